// Makes only the memory accesses of a step, with no grouping of ids and almost no arithmetic.
#include <cstdint>

// Reads all of `grad` in order, then reads and writes the given rows of each table once.
extern "C" uint32_t touch(const uint32_t* grad, int64_t grad_size, const int32_t* rows,
                          int64_t row_count, uint32_t* const* tables, const int64_t* widths,
                          int64_t table_count) {
  constexpr int64_t kLine = 16;
  const int64_t ahead = 1 + 384 / widths[0];
  uint32_t seen = 0;
#pragma omp parallel reduction(^ : seen) if (grad_size > 1 << 15)
  {
#pragma omp for nowait
    for (int64_t i = 0; i < grad_size; i += kLine) seen ^= grad[i];
#pragma omp for
    for (int64_t i = 0; i < row_count; ++i) {
      const int64_t next = rows[i + ahead < row_count ? i + ahead : i];
      for (int64_t t = 0; t < table_count; ++t) {
        for (int64_t j = 0; j < widths[t]; j += kLine) {
          __builtin_prefetch(tables[t] + next * widths[t] + j, 0, 2);
          ++tables[t][rows[i] * widths[t] + j];  // One word loads and dirties its whole cache line.
        }
      }
    }
  }
  return seen;
}
