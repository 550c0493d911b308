// Ids, grouped into bags, and their checked translation into rows of a table. No kernel reads an
// id or trusts an offset except through this file.
#pragma once

#include <cstdint>
#include <memory>

namespace fastfm {

constexpr int64_t kAbsent = -1;  // The row of a padding id.

struct Bags {
  const void* ids;
  bool wide_ids;  // int64, not int32
  int64_t entries, count;
  const int64_t* offsets;       // [count + 1], or null if each bag has `size` entries
  int64_t size;                 // Unused with offsets.
  const int64_t* field_starts;  // [fields + 1], or null if ids are rows
  int64_t fields;               // 0 if ragged ids have none.
  int64_t table_rows, padding_row;

  int64_t start(int64_t bag) const { return offsets ? offsets[bag] : bag * size; }

  // The first bag that starts at or after this entry.
  int64_t first_bag_from(int64_t entry) const;

  // Throws std::invalid_argument unless the offsets and field starts are sound.
  void check() const;

  // How many bags make a task that is worth a thread.
  int64_t per_task(int64_t dim) const;
};

// Turns the ids of bags [first, last) into rows, a few hundred at a time and ahead of the kernel,
// so that reading ids overlaps with waiting for the table.
class RowReader {
 public:
  // A kernel may look this far past a bag's end, to prefetch. Past the last bag, rows are absent.
  static constexpr int64_t kLookahead = 160;

  RowReader(const Bags& bags, int64_t first, int64_t last);

  // The rows of entries [begin, end). Throws std::out_of_range at an id outside its field or table.
  const int64_t* read(int64_t begin, int64_t end) {
    while (end + kLookahead > ready_) translate_more();
    return &rows_[begin - base_];
  }

 private:
  void translate_more();

  const Bags bags_;
  const int64_t base_, last_bag_, bags_per_step_;
  int64_t next_bag_, ready_;
  const std::unique_ptr<int64_t[]> rows_;
};

}  // namespace fastfm
