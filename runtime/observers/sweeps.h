// When a table drops its entries for what has died. Each weak reference pins a small block, and small blocks that
// outlive a step keep the allocator from joining the large ones between them, so the heap grows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>

namespace gradblame::runtime {

// A sweep comes only after a share of the table is new, which keeps the work linear.
class Sweeps {
 public:
  void note_new_entry() { ++new_entries_; }
  bool is_due() const { return new_entries_ >= std::max(kFewestNewEntries, survivors_); }
  bool is_due_after_backward() const { return new_entries_ > survivors_ / kShareAfterBackward; }

  template <class Table, class IsDead>
  void sweep(Table& table, IsDead is_dead) {
    const size_t before = table.size();
    for (auto item = table.begin(); item != table.end();)
      item = is_dead(item->second) ? table.erase(item) : std::next(item);
    // A sweep visits every bucket.
    if (table.bucket_count() > kMostBucketsForEntry * std::max(before, kFewestNewEntries)) table.shrink_to_fit();
    survivors_ = table.size();
    new_entries_ = 0;
  }

 private:
  static constexpr size_t kFewestNewEntries = 256, kShareAfterBackward = 8, kMostBucketsForEntry = 64;

  size_t new_entries_ = 0, survivors_ = 0;
};

}  // namespace gradblame::runtime
