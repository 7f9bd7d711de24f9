#include "platform/cores.h"

#if defined(__linux__)
#include <sched.h>

#include <fstream>
#include <sstream>
#elif defined(__APPLE__)
#include <pthread/qos.h>
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

#include <algorithm>
#include <set>

namespace moe::platform {
namespace {

struct Cpu {
  int id;
  int core;
  bool is_fast;
};

[[maybe_unused]] PerformanceCores fast_among(const std::vector<Cpu>& cpus) {
  PerformanceCores result;
  std::set<int> cores;
  for (const Cpu& cpu : cpus) {
    if (!cpu.is_fast) continue;
    result.ids.push_back(cpu.id);
    cores.insert(cpu.core);
  }
  result.count = static_cast<int>(cores.size());
  return result.ids.size() < cpus.size() ? result : PerformanceCores{};
}

#ifdef __linux__
int first_number(const std::string& path, int otherwise) {
  int number = 0;
  return std::ifstream(path) >> number ? number : otherwise;
}

// A list is like "0-7,16,18-19".
bool lists(const std::string& list, int id) {
  std::istringstream items(list);
  for (int first = 0; items >> first; items.ignore()) {
    int last = first;
    if (items.peek() == '-') items.ignore() >> last;
    if (first <= id && id <= last) return true;
  }
  return false;
}
#endif

}  // namespace

#if defined(__linux__)

// Intel's kinds of core have a list each. On Arm each CPU has a capacity, and there may be three
// kinds, of which the middle one is nearly as fast as the first.
PerformanceCores performance_cores(const std::string& root, const std::vector<int>& allowed) {
  const auto of_cpu = [&](int id, const char* file, int otherwise) {
    return first_number(root + "/devices/system/cpu/cpu" + std::to_string(id) + file, otherwise);
  };
  std::string intel;
  std::ifstream(root + "/devices/cpu_core/cpus") >> intel;
  int most = 0;
  for (const int id : allowed) most = std::max(most, of_cpu(id, "/cpu_capacity", 0));
  std::vector<Cpu> cpus;
  cpus.reserve(allowed.size());
  for (const int id : allowed) {
    const bool is_fast =
        intel.empty() ? of_cpu(id, "/cpu_capacity", most) >= most / 4 * 3 : lists(intel, id);
    cpus.push_back({id, of_cpu(id, "/topology/thread_siblings_list", id), is_fast});
  }
  return fast_among(cpus);
}

PerformanceCores performance_cores() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) return {};
  std::vector<int> allowed;
  for (int id = 0; id < CPU_SETSIZE; ++id) {
    if (CPU_ISSET(id, &set)) allowed.push_back(id);
  }
  return performance_cores("/sys", allowed);
}

void keep_to(const PerformanceCores& cores) noexcept {
  if (cores.count == 0) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int id : cores.ids) CPU_SET(id, &set);
  sched_setaffinity(0, sizeof set, &set);
}

#elif defined(__APPLE__)

PerformanceCores performance_cores() {
  const auto number = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  return {number("hw.nperflevels") > 1 ? number("hw.perflevel0.physicalcpu") : 0, {}};
}

// There is no affinity here, and the class of service chooses the kind of core.
void keep_to(const PerformanceCores& cores) noexcept {
  if (cores.count > 0) pthread_set_qos_class_self_np(QOS_CLASS_USER_INTERACTIVE, 0);
}

#elif defined(_WIN32)

// A higher efficiency class is a faster core. CPUs of two kinds fit in one processor group.
PerformanceCores performance_cores() {
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &bytes);
  std::vector<Record> buffer(bytes / sizeof(Record) + 1);
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  if (GetLogicalProcessorInformationEx(RelationProcessorCore, buffer.data(), &bytes) == 0 ||
      GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) == 0) {
    return {};
  }
  std::vector<Cpu> cpus;
  int highest = 0;
  for (DWORD at = 0; at < bytes;) {
    const auto* record =
        reinterpret_cast<const Record*>(reinterpret_cast<const BYTE*>(buffer.data()) + at);
    const GROUP_AFFINITY& group = record->Processor.GroupMask[0];
    if (group.Group != 0) return {};
    // Older MinGW headers have no name for the byte after Flags, which is EfficiencyClass.
    const int efficiency_class = reinterpret_cast<const BYTE*>(&record->Processor)[1];
    if ((group.Mask & allowed) != 0 && efficiency_class > highest) {
      highest = efficiency_class;
      for (Cpu& earlier : cpus) earlier.is_fast = false;
    }
    for (DWORD_PTR rest = group.Mask & allowed; rest != 0; rest &= rest - 1) {
      cpus.push_back({__builtin_ctzll(rest), static_cast<int>(at), efficiency_class == highest});
    }
    at += record->Size;
  }
  return fast_among(cpus);
}

void keep_to(const PerformanceCores& cores) noexcept {
  DWORD_PTR mask = 0;
  for (const int id : cores.ids) mask |= DWORD_PTR{1} << id;
  if (mask != 0) SetThreadAffinityMask(GetCurrentThread(), mask);
}

#else

PerformanceCores performance_cores() { return {}; }
void keep_to(const PerformanceCores& /*cores*/) noexcept {}

#endif

}  // namespace moe::platform
