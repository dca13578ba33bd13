// Implements ops/overwrite.h.
#include "ops/overwrite.h"

#include <algorithm>
#include <cstring>

#include "base/instruction_set.h"
#include "base/prefetch.h"
#include "base/select.h"

namespace jaxsparse {
namespace {

constexpr int64_t kSelectionSize = 512, kAhead = 16;
constexpr int64_t kMostThreads = 8;  // Each thread reads all the ids, so more would gain little.

// Writes those rows of `task` whose ids lie in [first, first + size).
void OverwriteRange(const OverwriteTask task, uint32_t first, uint32_t size) {
  const auto in_range = [&](int64_t i) {
    return static_cast<uint32_t>(task.ids[i]) - first < size;
  };
  ForEachSelection<kSelectionSize>(
      task.count, in_range, [&](const int64_t* positions, int64_t count) {
        for (int64_t i = -kAhead; i < count; ++i) {
          if (i + kAhead < count) {
            const int64_t start = task.ids[positions[i + kAhead]] * task.row_bytes;
            for (int64_t at = 0; at < std::min(task.row_bytes, kBytesAhead); at += kCacheLine) {
              Prefetch<kSecondLevel>(task.table, start + at);
            }
          }
          if (i < 0) continue;
          const char* row = task.values + (task.shared ? 0 : positions[i] * task.row_bytes);
          std::memcpy(task.table + task.ids[positions[i]] * task.row_bytes, row, task.row_bytes);
        }
      });
}

}  // namespace

// Threads divide the table's rows, not the ids, so that no two threads write the same row.
void Overwrite(const OverwriteTask& task, const Pool& pool) {
  const int64_t bytes = task.count * task.row_bytes;
  const Pool workers = pool.AtMost(std::min(bytes / kBytesPerThread, kMostThreads));
  const auto begin = [&](int64_t part) { return task.rows * part / workers.threads; };
  const auto overwrite = Vectorized<OverwriteRange>();
  ParallelFor(workers, workers.threads, [&](int64_t part, int64_t) {
    overwrite(task, begin(part), begin(part + 1) - begin(part));
  });
}

}  // namespace jaxsparse
