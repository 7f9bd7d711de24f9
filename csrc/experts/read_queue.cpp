#include "experts/read_queue.h"

#include <algorithm>
#include <utility>

#include "platform/thread.h"

namespace moe {
namespace {

// A started read cannot be cancelled, so a demand may wait behind this many less urgent reads.
constexpr int kMostLesserReads = 4;
// Experts are queued by rising key, so a neighbour in the file is near the front or nowhere.
constexpr int kNeighbours = 8;

Staging::Sizes staging_sizes(const ExpertCatalog& catalog) {
  Staging::Sizes sizes = catalog.staging_sizes();
  // Room to merge small pieces.
  sizes.piece_bytes = std::max(sizes.piece_bytes, std::min(kPieceBytes, 8 * sizes.piece_bytes));
  return sizes;
}

}  // namespace

ReadQueue::ReadQueue(const ExpertCatalog& catalog, ModelFiles& files, std::mutex& mutex,
                     OnEnd on_end)
    : catalog_(catalog),
      files_(files),
      mutex_(mutex),
      on_end_(std::move(on_end)),
      most_read_bytes_(staging_sizes(catalog).piece_bytes),
      staging_(kThreads, staging_sizes(catalog)),
      jobs_(catalog.size()),
      queues_(catalog.size(), kUrgencies) {
  try {
    for (int thread = 0; thread < kThreads; ++thread) {
      threads_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ReadQueue::~ReadQueue() { stop(); }

void ReadQueue::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

size_t ReadQueue::memory_bytes(const ExpertCatalog& catalog) {
  return StagingSet::bytes(kThreads, staging_sizes(catalog)) +
         catalog.size() * (sizeof(Job) + IndexLists::kBytesPerItem);
}

void ReadQueue::submit(int key, PagedExpert& target, Urgency urgency) {
  jobs_[key] = {&target, {}, 0, nullptr};
  queues_.push_back(urgency, key);
  work_.notify_one();
}

bool ReadQueue::promote(int key) {
  if (!jobs_[key].failure && !all_claimed(key)) {
    queues_.push_back(kDemand, key);
    work_.notify_one();
  }
  return jobs_[key].begun();
}

void ReadQueue::withdraw(int key) {
  queues_.remove(key);
  end_if_idle(key);
}

int ReadQueue::next_key() const {
  const int urgencies = reads_in_flight_ < kMostLesserReads ? kUrgencies : kDemand + 1;
  int key = IndexLists::kNone;
  for (int urgency = 0; urgency < urgencies && key == IndexLists::kNone; ++urgency) {
    key = queues_.front(urgency);
  }
  return key;
}

bool ReadQueue::all_claimed(int key) const {
  const std::span<const ExpertPart> parts = catalog_.parts(key);
  return std::equal(
      parts.begin(), parts.end(), jobs_[key].next_rows.begin(),
      [](const ExpertPart& part, int next_row) { return next_row == part.source.stored_rows(); });
}

// Adds a part's next piece to a read, if that is empty or ends where the piece starts.
bool ReadQueue::claim(int key, int part, Read& read) {
  const TensorSource& source = catalog_.parts(key)[part].source;
  int& next_row = jobs_[key].next_rows[part];
  const int rows = source.piece_rows(next_row);
  const ByteRange range = source.range(next_row, rows);
  if (rows == 0) return false;
  if (read.count == 0) {
    read.file = source.file();
    read.range = {range.offset, 0};
  }
  if (source.file() != read.file || range.offset != read.range.end() ||
      read.range.bytes + range.bytes > most_read_bytes_) {
    return false;
  }
  read.range.bytes += range.bytes;
  read.pieces[read.count++] = {key, part, next_row, range, nullptr};
  next_row += rows;
  ++jobs_[key].pieces_in_flight;
  if (all_claimed(key)) queues_.remove(key);
  return true;
}

bool ReadQueue::claim_adjacent(int urgency, Read& read) {
  int key = queues_.front(urgency);
  for (int tried = 0; tried < kNeighbours && key != IndexLists::kNone; ++tried) {
    for (int part = 0; part < static_cast<int>(catalog_.parts(key).size()); ++part) {
      if (claim(key, part, read)) return true;
    }
    key = queues_.after(key);
  }
  return false;
}

ReadQueue::Read ReadQueue::claim_read(int urgency) {
  Read read{};
  while (read.count < kMostMerged && claim_adjacent(urgency, read)) {
  }
  return read;
}

std::exception_ptr ReadQueue::attempt(int file, std::span<const Piece> pieces,
                                      Staging& staging) const {
  const uint64_t offset = pieces.front().range.offset;
  try {
    const uint8_t* stored =
        files_[file].fetch({offset, pieces.back().range.end() - offset}, staging.piece);
    for (const Piece& piece : pieces) {
      uint8_t* const* groups = jobs_[piece.key].target->groups[piece.part];
      catalog_.parts(piece.key)[piece.part].source.lay_out(
          stored + (piece.range.offset - offset), piece.first_row, files_, staging,
          [&](int group) { return groups[group]; });
    }
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

void ReadQueue::perform(int file, std::span<Piece> pieces, Staging& staging) const {
  const std::exception_ptr failure = attempt(file, pieces, staging);
  if (!failure) return;
  // One by one, so that an Expert does not fail for its neighbour's sake.
  for (Piece& piece : pieces) {
    piece.failure = pieces.size() == 1 ? failure : attempt(file, {&piece, 1}, staging);
  }
}

void ReadQueue::finish(const Piece& piece) {
  Job& job = jobs_[piece.key];
  --job.pieces_in_flight;
  if (piece.failure) {
    job.failure = piece.failure;
    queues_.remove(piece.key);
  }
  end_if_idle(piece.key);
}

void ReadQueue::end_if_idle(int key) {
  Job& job = jobs_[key];
  if (job.pieces_in_flight > 0 || queues_.list_of(key) != IndexLists::kNone) return;
  const bool whole = !job.failure && all_claimed(key);
  on_end_(key, {job.begun(), whole, std::exchange(job.failure, nullptr)});
}

void ReadQueue::serve(int thread) {
  platform::prepare_thread("moe-read");
  std::unique_lock lock(mutex_);
  for (;;) {
    work_.wait(lock, [&] { return stopping_ || next_key() != IndexLists::kNone; });
    if (stopping_) return;
    Read read = claim_read(queues_.list_of(next_key()));
    const std::span pieces(read.pieces.data(), read.count);
    ++reads_in_flight_;
    if (next_key() != IndexLists::kNone) work_.notify_one();
    lock.unlock();
    perform(read.file, pieces, staging_[thread]);
    lock.lock();
    --reads_in_flight_;
    for (const Piece& piece : pieces) finish(piece);
  }
}

}  // namespace moe
