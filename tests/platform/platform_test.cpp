// The promises of csrc/platform, which are the same on every system.
#ifdef _WIN32
#include <winsock2.h>
#else
#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#endif

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "platform/cores.h"
#include "platform/file.h"
#include "platform/library.h"
#include "platform/memory.h"
#include "platform/thread.h"
#include "support/error.h"

namespace moe::platform {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFileBytes = 300'001;  // ends inside a block

int failures = 0;

void check(bool holds, const std::string& claim) {
  if (holds) return;
  ++failures;
  std::cout << "FAILED: " << claim << '\n';
}

template <class Body>
void check_refusal(moe_status status, const std::string& words, Body body) {
  moe_message message{};
  const bool refused = guarded(message, body) == status;
  check(refused && text_of(message.text).find(words) != std::string::npos,
        "an error says '" + words + "', not '" + message.text + "'");
}

std::string utf8(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

uint8_t byte_at(uint64_t offset) { return static_cast<uint8_t>(offset % 251); }

// Leaves a hole before `first`.
void write_bytes(const fs::path& path, uint64_t first) {
  std::ofstream file(path, std::ios::binary);
  file.seekp(static_cast<std::streamoff>(first));
  for (size_t index = 0; index < kFileBytes; ++index) {
    file.put(static_cast<char>(byte_at(first + index)));
  }
}

bool holds_range(const uint8_t* data, ByteRange range) {
  uint64_t offset = range.offset;
  return std::all_of(data, data + range.bytes,
                     [&](auto byte) { return byte == byte_at(offset++); });
}

bool reads_random_ranges(const File& file, uint64_t first, unsigned seed) {
  std::mt19937 random(seed);
  const Memory buffer(File::buffer_bytes(kFileBytes));
  Mapping mapping;
  bool right = true;
  for (int round = 0; round < 40; ++round) {
    const size_t start = random() % kFileBytes;
    const size_t left = kFileBytes - start;
    const ByteRange range{first + start, round % 4 == 0 ? left : 1 + random() % left};
    file.expect(range);
    right &= holds_range(file.read(range, buffer.data()), range);
    right &= holds_range(file.map(range, mapping), range);
    file.forget(range);
  }
  return right;
}

void test_reads(const fs::path& path, uint64_t first, bool direct) {
  const File file(utf8(path), direct);
  file.expect_random_reads();
  check(direct || !file.direct(), "reads are direct only on request");
  check(file.stamp().bytes == first + kFileBytes, "a stamp has the file's size");
  std::atomic<int> right = 0;
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 8; ++seed) {
    threads.emplace_back([&, seed] { right += reads_random_ranges(file, first, seed) ? 1 : 0; });
  }
  for (std::thread& thread : threads) thread.join();
  check(right == 8, "eight threads read at once from byte " + std::to_string(first));

  const Memory buffer(File::buffer_bytes(10));
  Mapping mapping;
  for (const uint64_t start : {first + kFileBytes - 9, first + 2 * kFileBytes}) {
    const std::string words = utf8(path) + ": is truncated";
    check_refusal(MOE_BAD_FILE, words, [&] { file.read({start, 10}, buffer.data()); });
    check_refusal(MOE_BAD_FILE, words, [&] { file.map({start, 10}, mapping); });
  }
}

void test_changes(const fs::path& path) {
  write_bytes(path, 0);
  const File file(utf8(path), false);
  const File::Stamp before = file.stamp();
  check(file.stamp() == before, "a stamp stays while the file does");
  fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(10));
  check(file.stamp().modified_nanoseconds > before.modified_nanoseconds, "a stamp has the time");
  fs::resize_file(path, 100);
  check(file.stamp().bytes == 100, "an open file can be cut short");
  check(fs::remove(path), "an open file can be deleted");
}

void test_files(const fs::path& folder) {
  const fs::path path = folder / u8"mod\u00e8le \u65e5\u672c \U0001F600.bin";
  check_refusal(MOE_BAD_FILE, utf8(path) + ": cannot be opened: ", [&] { File(utf8(path), true); });
  for (const uint64_t first : {uint64_t{0}, (uint64_t{1} << 32) - 1000}) {
    write_bytes(path, first);
    for (const bool direct : {false, true}) test_reads(path, first, direct);
  }
  test_changes(path);

  // Longer than the 260 characters of Windows, and with a step back.
  const std::string name(240, 'n');
#ifdef _WIN32
  write_bytes(LR"(\\?\)" + (folder / name).wstring(), 0);
#else
  write_bytes(folder / name, 0);
#endif
  const File file(utf8(folder) + "/../" + utf8(folder.filename()) + "/" + name, false);
  check(file.stamp().bytes == kFileBytes, "a long path opens");
}

void test_memory() {
  constexpr size_t kBytes = size_t{9} << 20;
  constexpr size_t kKept = (size_t{3} << 20) + 5;
  const Memory memory(kBytes);
  uint8_t* data = memory.data();
  check(reinterpret_cast<uintptr_t>(data) % File::kAlignment == 0, "memory suits direct reads");
  check(std::count(data, data + kBytes, 0) == kBytes, "memory starts as zeros");
  std::fill_n(data, kBytes, 1);
  memory.discard_from(kKept);
  std::fill(data + kKept, data + kBytes, 1);
  check(std::count(data, data + kBytes, 1) == kBytes, "discarded memory can be used again");
  check(Memory(0).data() != nullptr, "no bytes is a size too");
  check_refusal(MOE_OUT_OF_MEMORY, "the system refused", [] { Memory(size_t{1} << 60); });
}

void test_libraries() {
#ifdef _WIN32
  const char* library = "msvcrt.dll";
#elif defined(__APPLE__)
  const char* library = "libSystem.dylib";
#else
  const char* library = "libc.so.6";
#endif
  const auto absolute = reinterpret_cast<int (*)(int)>(find_symbol(library, "abs"));
  check(absolute(-3) == 3, "a library's function can be called");
  check_refusal(MOE_BACKEND_FAILED, "no_symbol", [&] { find_symbol(library, "no_symbol"); });
  check_refusal(MOE_BACKEND_FAILED, "no-library", [] { find_symbol("no-library", "abs"); });
}

void test_threads() {
  std::thread([] {
    std::fesetround(FE_UPWARD);
#ifdef __x86_64__
    constexpr unsigned kFlushSubnormals = 0x8040;
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | kFlushSubnormals);
#endif
    prepare_thread("moe-test");
    const volatile float tiny = 1e-20F;
    check(1 + tiny == 1, "a prepared thread rounds to nearest");
    const volatile float subnormal = tiny * tiny;
    check(subnormal > 0, "a prepared thread keeps subnormal numbers");
  }).join();
}

// Over loopback TCP, as Python's socket pairs are on Windows.
void test_waking() {
#ifdef _WIN32
  WSADATA ignored;
  WSAStartup(MAKEWORD(2, 2), &ignored);
  using socklen_t = int;
#endif
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const auto listener = socket(AF_INET, SOCK_STREAM, 0);
  const auto writer = socket(AF_INET, SOCK_STREAM, 0);
  const int least = 1;
  const auto* option = reinterpret_cast<const char*>(&least);
  setsockopt(listener, SOL_SOCKET, SO_RCVBUF, option, sizeof least);
  setsockopt(writer, SOL_SOCKET, SO_SNDBUF, option, sizeof least);
  if (bind(listener, generic, size) != 0 || listen(listener, 1) != 0 ||
      getsockname(listener, generic, &size) != 0 || connect(writer, generic, size) != 0) {
    return check(false, "two sockets connect");
  }
  const auto reader = accept(listener, nullptr, nullptr);
  // Far more than the buffers hold, so this would hang if it could block.
  for (int round = 0; round < 20'000; ++round) wake(static_cast<int64_t>(writer));
  char byte = 1;
  check(recv(reader, &byte, 1, 0) == 1 && byte == 0, "a wake arrives");
}

void test_this_machines_cores() {
  const PerformanceCores cores = performance_cores();
  const auto cpus = static_cast<int>(std::thread::hardware_concurrency());
  check(cores.count >= 0 && cores.count < cpus, "the performance cores are not all the cores");
}

#ifdef __linux__
void test_kinds_of_core(const fs::path& folder) {
  const auto write = [](const fs::path& path, const std::string& text) {
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  const auto cpu = [](const fs::path& root, int id) {
    return root / "devices/system/cpu" / ("cpu" + std::to_string(id));
  };
  const auto ids = [](int first, int end) {
    std::vector<int> all(end - first);
    std::iota(all.begin(), all.end(), first);
    return all;
  };
  const auto finds = [](const fs::path& root, const std::vector<int>& allowed, int count,
                        const std::vector<int>& expected) {
    const PerformanceCores cores = performance_cores(root.string(), allowed);
    return cores.count == count && cores.ids == expected;
  };

  // Six cores with two threads each, and eight with one. The fast ones are not all first.
  const fs::path intel = folder / "intel";
  write(intel / "devices/cpu_core/cpus", "0-9,18,19");
  for (int id = 0; id < 20; ++id) {
    const std::string pair = std::to_string(id & ~1) + "-" + std::to_string(id | 1);
    write(cpu(intel, id) / "topology/thread_siblings_list",
          id < 10 || id > 17 ? pair : std::to_string(id));
    write(cpu(intel, id) / "cpu_capacity", "1024");
  }
  check(finds(intel, ids(0, 20), 6, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 18, 19}),
        "Intel's kinds of core");
  check(finds(intel, ids(7, 13), 2, {7, 8, 9}), "only the allowed cores count");
  check(finds(intel, ids(10, 18), 0, {}), "efficiency cores alone are all alike");

  const fs::path arm = folder / "arm";
  const int capacities[] = {280, 280, 280, 855, 855, 855, 855, 1024};
  for (int id = 0; id < 8; ++id)
    write(cpu(arm, id) / "cpu_capacity", std::to_string(capacities[id]));
  check(finds(arm, ids(0, 8), 5, ids(3, 8)), "Arm's kinds of core");
  check(finds(folder / "nothing", ids(0, 8), 0, {}), "cores are alike unless the system says not");

  std::thread([] {
    const int here = sched_getcpu();
    keep_to({1, {here}});
    cpu_set_t set;
    check(sched_getaffinity(0, sizeof set, &set) == 0 && CPU_COUNT(&set) == 1 &&
              CPU_ISSET(here, &set),
          "a thread keeps to its cores");
  }).join();
}
#endif

}  // namespace
}  // namespace moe::platform

int main() {
  using namespace moe::platform;
  const fs::path folder =
      fs::temp_directory_path() / ("moe-platform-" + std::to_string(std::random_device()()));
  fs::create_directory(folder);
  test_files(folder);
  test_memory();
  test_libraries();
  test_threads();
  test_waking();
  test_this_machines_cores();
#ifdef __linux__
  test_kinds_of_core(folder);
#endif
  fs::remove_all(folder);
  std::cout << "platform - " << failures << " failed\n";
  return failures == 0 ? 0 : 1;
}
