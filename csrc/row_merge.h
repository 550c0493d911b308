// Sums the entries of a sparse gradient that share a row, for the optimisers. Unlike merge.h, it
// never repeats a row. The result does not depend on the number of threads.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "dtype.h"

namespace fastfm {

// A hash of the row splits the entries into parts that fit in the cache, and that share no row.
class RowMerge {
 public:
  // Throws if an entry's row is outside the table.
  RowMerge(const int64_t* entry_rows, int64_t entries, int64_t table_rows);

  int64_t row_count() const { return first_row_.back(); }

  // rows: [row_count], in no particular order.
  void list_rows(int64_t* rows) const;

  // numbers: [entries], each one's place among those rows.
  void number_entries(int64_t* numbers) const;

  // values: [entries, dim]; sums: [row_count, dim]. The dtype is float32 or float64.
  void sum(DType dtype, const void* values, int64_t dim, void* sums) const;

  // Where each row's sum is. A row with one entry is not copied: its sum is that entry.
  struct Located {
    std::vector<const void*> sums;
    std::vector<std::unique_ptr<std::byte[]>> memory;
  };
  Located locate(DType dtype, const void* values, int64_t dim) const;

 private:
  void split(const int64_t* entry_rows, int64_t entries, int64_t table_rows);
  int64_t number_rows(int64_t part, std::vector<uint32_t>& table);

  int64_t parts() const { return int64_t(1) << part_bits_; }

  int part_bits_ = 0;
  std::vector<int64_t> first_entry_, first_row_;  // for each part, and one more
  // By part: each entry's place in the gradient, and the number of its row within the part.
  std::unique_ptr<uint32_t[]> places_, numbers_;
  // By part: at first each entry's row, and then the part's distinct rows.
  std::unique_ptr<int64_t[]> rows_;
};

}  // namespace fastfm
