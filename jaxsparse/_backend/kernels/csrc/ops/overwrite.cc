// Implements ops/overwrite.h.
#include "ops/overwrite.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/instruction_set.h"
#include "base/partition.h"
#include "base/prefetch.h"
#include "base/select.h"

namespace jaxsparse {
namespace {

constexpr int64_t kSelectionSize = 512, kAhead = 16;

// Writes the rows for `count` of the ids, whose positions are the lower words of `positions`.
template <class Position>
void WriteRows(const OverwriteTask& task, const Position* positions, int64_t count) {
  const auto row = [&](int64_t i) { return task.ids[static_cast<uint32_t>(positions[i])]; };
  for (int64_t i = -kAhead; i < count; ++i) {
    if (i + kAhead < count) {
      for (int64_t at = 0; at < std::min(task.row_bytes, kBytesAhead); at += kCacheLine) {
        Prefetch<kSecondLevel>(task.table, row(i + kAhead) * task.row_bytes + at);
      }
    }
    if (i < 0) continue;
    const int64_t given = task.shared ? 0 : static_cast<uint32_t>(positions[i]);
    std::memcpy(task.table + row(i) * task.row_bytes, task.values + given * task.row_bytes,
                task.row_bytes);
  }
}

// Writes those rows of `task` whose ids lie in [first, first + size).
void OverwriteRange(const OverwriteTask task, uint32_t first, uint32_t size) {
  const auto in_range = [&](int64_t i) {
    return static_cast<uint32_t>(task.ids[i]) - first < size;
  };
  ForEachSelection<kSelectionSize>(
      task.count, in_range,
      [&](const int64_t* positions, int64_t count) { WriteRows(task, positions, count); });
}

// Sets single bytes to one value, which costs less than dividing them among threads would.
void Mark(const OverwriteTask task) {
  const char mark = *task.values;
  for (int64_t i = 0; i < task.count; ++i) {
    Prefetch(task.table, task.ids[std::min(i + 2 * kAhead, task.count - 1)]);
    if (task.ids[i] >= 0 && task.ids[i] < task.rows) task.table[task.ids[i]] = mark;
  }
}

}  // namespace

// Threads divide the table's rows, not the ids, so that no two threads write the same row.
void Overwrite(const OverwriteTask& task, const Pool& pool) {
  if (task.shared && task.row_bytes == 1) return Mark(task);
  const Pool workers = pool.AtMost(task.count * task.row_bytes / kBytesPerThread);
  const int parts = workers.threads;
  const auto bounds = SplitRows(task.ids, task.count, task.rows, parts);
  if (parts <= kMostScannedParts) {
    const auto overwrite = Vectorized<OverwriteRange>();
    return ParallelFor(workers, parts, [&](int64_t part, int64_t) {
      overwrite(task, bounds[part], bounds[part + 1] - bounds[part]);
    });
  }
  Buffer memory;
  std::vector<Partition> dealt{{task.ids, nullptr, task.count, bounds, memory}};
  Partition::Deal(dealt, workers);
  ParallelFor(workers, parts, [&](int64_t part, int64_t) {
    WriteRows(task, dealt[0].Keys(part), dealt[0].Size(part));
  });
}

}  // namespace jaxsparse
