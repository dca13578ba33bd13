#include "run.h"

#include <algorithm>
#include <cstring>
#include <deque>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "group.h"
#include "rows.h"

namespace jaxsparse {
namespace {

// Below these amounts, waking a thread costs more than it saves.
constexpr int64_t kIdsPerThread = 4096;
constexpr int64_t kBytesPerThread = 32 << 10;
constexpr int64_t kBytesPerChunk = 32 << 10;
// Every part reads all the ids, so more parts than this gain nothing.
constexpr int64_t kMaxParts = 8;
constexpr int64_t kChunksPerThread = 8;

// Takes subnormal numbers for zero while it lives, as XLA's threads do: x86 is slow on them.
// It must not live while a pool starts threads, which would inherit the mode.
class NoSubnormals {
#if defined(__x86_64__)
 public:
  NoSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~NoSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// One range of one job's table.
struct Part {
  const Job* job;
  uint32_t low, high;
  Groups groups;
};

Pool Limited(Pool pool, int64_t threads) {
  pool.threads = std::clamp<int64_t>(threads, 1, pool.threads);
  return pool;
}

std::vector<Part> GroupIds(const std::vector<Job>& jobs, const Pool& pool) {
  std::vector<Part> parts;
  int64_t ids = 0;
  for (const Job& job : jobs) {
    const int64_t work = job.Has(kSummed) ? 0 : job.id_count;
    const int count = std::min(Limited(pool, work / kIdsPerThread).threads, kMaxParts);
    const auto bounds = SplitRows(job.ids, job.id_count, job.table_rows, count);
    for (int i = 0; i < count; ++i) parts.push_back({&job, bounds[i], bounds[i + 1], {}});
    ids += work;
  }
  thread_local std::deque<Grouper> callers_groupers;
  auto& groupers = callers_groupers;  // Helpers must not see their own thread's.
  groupers.resize(std::max(groupers.size(), parts.size()));
  ParallelFor(Limited(pool, ids / kIdsPerThread), parts.size(), [&](int64_t i) {
    const Job& job = *parts[i].job;
    parts[i].groups = job.Has(kSummed)
                          ? AlreadyGrouped(job.ids, job.id_count, job.table_rows)
                          : groupers[i].Group(job.ids, job.id_count, parts[i].low, parts[i].high);
  });
  return parts;
}

int64_t BytesTouched(const Part& part) {
  const Job& job = *part.job;
  const Groups& groups = part.groups;
  int64_t row_bytes = job.param.row_bytes + job.update.row_bytes;
  for (const Matrix& state : job.state) row_bytes += state.row_bytes;
  const int64_t entries = groups.starts ? groups.starts[groups.size] : groups.size;
  return groups.size * row_bytes + entries * job.grad.row_bytes;
}

void PadOutputs(const Job& job, int64_t used) {
  if (job.rows_out) std::fill(job.rows_out + used, job.rows_out + job.slots, job.table_rows);
  if (job.Has(kZeroPadding) && job.update.data) {
    std::memset(job.update.Row(used), 0, (job.slots - used) * job.update.row_bytes);
  }
}

}  // namespace

void Run(const std::vector<Job>& jobs, const Pool& pool) {
  const std::vector<Part> parts = GroupIds(jobs, pool);
  int64_t bytes = 0;
  for (const Part& part : parts) bytes += BytesTouched(part);
  const Pool workers = Limited(pool, bytes / kBytesPerThread);
  const int64_t wanted = workers.threads == 1
                             ? 1
                             : std::min(workers.threads * kChunksPerThread, bytes / kBytesPerChunk);

  std::vector<Chunk> chunks;
  std::vector<int64_t> used(jobs.size(), 0);
  for (const Part& part : parts) {
    const int64_t size = part.groups.size;
    const int64_t count = std::min(size, BytesTouched(part) * wanted / (bytes + 1) + 1);
    int64_t& slot = used[part.job - jobs.data()];
    for (int64_t i = 0; i < count; ++i) {
      chunks.push_back({part.job, part.groups, slot, size * i / count, size * (i + 1) / count});
    }
    slot += size;
  }

  const int64_t job_count = jobs.size();
  ParallelFor(workers, job_count + chunks.size(), [&](int64_t task) {
    if (task < job_count) return PadOutputs(jobs[task], used[task]);
    const Chunk& chunk = chunks[task - job_count];
    if (int32_t* out = chunk.job->rows_out) {
      const int32_t* rows = chunk.groups.rows;
      std::copy(rows + chunk.begin, rows + chunk.end, out + chunk.first_slot + chunk.begin);
    }
    [[maybe_unused]] const NoSubnormals mode;
    StepChunk(chunk);
  });
}

}  // namespace jaxsparse
