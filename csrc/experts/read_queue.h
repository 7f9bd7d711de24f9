// Reads Experts into their pages, on threads of its own.
//
// Work is taken a piece at a time, so all threads serve the most urgent Expert, and one that is
// withdrawn or overtaken costs only the pieces already begun. Pieces that are adjacent in a file
// become one read, across Experts too.
//
// The queue shares its owner's mutex. Every call but the destructor is made with it held.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <thread>

#include "experts/paging.h"
#include "support/index_lists.h"

namespace moe {

class ReadQueue {
 public:
  static constexpr int kThreads = 8;

  enum Urgency { kDemand, kPrefetch, kWarm, kUrgencies };

  struct Outcome {
    bool begun;
    bool whole;
    std::exception_ptr failure;  // null if the read is whole, or was withdrawn
  };
  // Called once for each submission, with the mutex held, when no thread touches the pages.
  using OnEnd = std::function<void(int key, const Outcome& outcome)>;

  ReadQueue(const ExpertCatalog& catalog, ModelFiles& files, std::mutex& mutex, OnEnd on_end);
  ~ReadQueue();
  ReadQueue(const ReadQueue&) = delete;
  ReadQueue& operator=(const ReadQueue&) = delete;

  static size_t memory_bytes(const ExpertCatalog& catalog);

  void submit(int key, PagedExpert& target, Urgency urgency);
  // Raises a submission to kDemand, even if it was withdrawn and has not ended yet. Returns whether
  // its reading had begun.
  bool promote(int key);
  void withdraw(int key);

 private:
  static constexpr size_t kMostMerged = 24;

  struct Job {
    PagedExpert* target = nullptr;
    std::array<int, ExpertCatalog::kMostParts> next_rows{};
    int pieces_in_flight = 0;
    std::exception_ptr failure;

    bool begun() const { return next_rows != decltype(next_rows){}; }
  };
  struct Piece {
    int key;
    int part;
    int first_row;
    ByteRange range;
    std::exception_ptr failure;
  };
  struct Read {
    int file;
    ByteRange range;
    size_t count;
    std::array<Piece, kMostMerged> pieces;
  };

  int next_key() const;
  bool all_claimed(int key) const;
  bool claim(int key, int part, Read& read);
  bool claim_adjacent(int urgency, Read& read);
  Read claim_read(int urgency);
  std::exception_ptr attempt(int file, std::span<const Piece> pieces, Staging& staging) const;
  void perform(int file, std::span<Piece> pieces, Staging& staging) const;
  void finish(const Piece& piece);
  void end_if_idle(int key);
  void serve(int thread);
  void stop();

  const ExpertCatalog& catalog_;
  ModelFiles& files_;
  std::mutex& mutex_;
  OnEnd on_end_;
  size_t most_read_bytes_;
  StagingSet staging_;
  std::vector<Job> jobs_;
  IndexLists queues_;  // the jobs with pieces left to claim
  int reads_in_flight_ = 0;
  bool stopping_ = false;
  std::condition_variable work_;
  std::vector<std::thread> threads_;
};

}  // namespace moe
