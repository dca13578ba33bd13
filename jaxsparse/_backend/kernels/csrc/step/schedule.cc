// Implements step/schedule.h with two parallel loops: one groups the ids, and one steps the rows.
// Everything is allocated before the second loop, which is the only one to write the jobs' arrays.
#include "step/schedule.h"

#include <algorithm>
#include <cstring>

#include "base/buffer.h"
#include "step/group.h"
#include "step/row_loop.h"

namespace jaxsparse {
namespace {

constexpr int64_t kIdsPerThread = 4096;  // For fewer, waking a thread costs more than it saves.
constexpr int64_t kMaxParts = 8;         // Every part reads all the ids, so more gain nothing.
constexpr int64_t kMaxKeptBytes = 64 << 20;

// Lends a call its scratch memory. The calling thread keeps the memory for its next call, unless
// there is more than kMaxKeptBytes.
class Workspace {
 public:
  ~Workspace() {
    int64_t bytes = 0;
    for (const GroupMemory& memory : kept_.groups) bytes += memory.Bytes();
    for (const SortMemory& memory : kept_.sorts) bytes += memory.Bytes();
    for (const Buffer& memory : kept_.blocks) bytes += memory.Bytes();
    if (bytes > kMaxKeptBytes) kept_ = {};
  }

  GroupMemory* ForGroups(size_t parts) { return AtLeast(kept_.groups, parts); }
  SortMemory* ForSorts(size_t workers) { return AtLeast(kept_.sorts, workers); }
  Buffer* ForBlocks(size_t workers) { return AtLeast(kept_.blocks, workers); }

 private:
  struct Kept {
    std::vector<GroupMemory> groups;
    std::vector<SortMemory> sorts;
    std::vector<Buffer> blocks;
  };

  static Kept& OfThisThread() {
    thread_local Kept kept;
    return kept;
  }

  template <class T>
  static T* AtLeast(std::vector<T>& items, size_t count) {
    items.resize(std::max(items.size(), count));
    return items.data();
  }

  Kept& kept_ = OfThisThread();
};

// Describes one sorting task: the rows [low, high) of one job's table, and their groups once
// sorted.
struct Part {
  const Job* job;
  uint32_t low, high;
  Groups groups;
};

int64_t IdsToSort(const Job& job) { return job.Has(kSummed) ? 0 : job.grad.count; }

// Groups the ids of all jobs, and returns the parts in order of job and row. Threads take whole
// tables if there are enough tables, and otherwise ranges of a table's rows.
std::vector<Part> GroupIds(const std::vector<Job>& jobs, const Pool& pool, Workspace& workspace) {
  int64_t ids = 0;
  for (const Job& job : jobs) ids += IdsToSort(job);
  const Pool workers = pool.AtMost(ids / kIdsPerThread);
  std::vector<Part> parts;
  for (const Job& job : jobs) {
    const int64_t share = (workers.threads * IdsToSort(job) + ids / 2) / std::max<int64_t>(ids, 1);
    const int count = std::clamp<int64_t>(share, 1, kMaxParts);
    const auto bounds = SplitRows(job.grad, job.table_rows, count);
    for (int i = 0; i < count; ++i) parts.push_back({&job, bounds[i], bounds[i + 1], {}});
  }
  GroupMemory* memory = workspace.ForGroups(parts.size());
  SortMemory* scratch = workspace.ForSorts(workers.threads);
  ParallelFor(workers, parts.size(), [&](int64_t i, int64_t worker) {
    Part& part = parts[i];
    const Job& job = *part.job;
    part.groups = job.Has(kSummed)
                      ? AlreadyGrouped(job.grad, job.table_rows)
                      : Group(job.grad, part.low, part.high, scratch[worker], memory[i]);
  });
  return parts;
}

// Estimates the memory traffic of stepping `part`, which is the measure for dividing the work.
int64_t BytesTouched(const Part& part) {
  const Job& job = *part.job;
  const Runs& runs = part.groups.runs;
  int64_t row_bytes = job.param.row_bytes + job.result.row_bytes;
  for (const Matrix& state : job.state) row_bytes += state.row_bytes;
  return runs.size * row_bytes +
         runs.entries * job.grad.values.width * SizeOf(job.grad.values.type);
}

// Marks the rows of the job's result from `used` on as padding, and zeroes them if the output says
// so.
void PadResult(const Job& job, int64_t used) {
  const int64_t spare = job.result.rows - used;
  if (job.result_rows) std::fill_n(job.result_rows + used, spare, job.table_rows);
  if (job.output == Output::kCleared || job.output == Output::kSquaredNorms) {
    std::memset(job.result.Row(used), 0, spare * job.result.row_bytes);
  }
}

}  // namespace

std::vector<int64_t> Run(const std::vector<Job>& jobs, const Pool& pool) {
  Workspace workspace;
  const std::vector<Part> parts = GroupIds(jobs, pool, workspace);
  int64_t bytes = 0;
  for (const Part& part : parts) bytes += BytesTouched(part);
  const Pool workers = pool.AtMost(bytes / kBytesPerThread);
  const int64_t wanted = ChunkCount(workers, bytes);

  std::vector<Chunk> chunks;
  std::vector<int64_t> used(jobs.size(), 0);
  for (const Part& part : parts) {
    const int64_t size = part.groups.runs.size;
    const int64_t count = std::min(size, BytesTouched(part) * wanted / (bytes + 1) + 1);
    int64_t& result_row = used[part.job - jobs.data()];
    for (int64_t i = 0; i < count; ++i) {
      chunks.push_back(
          {part.job, part.groups, result_row, size * i / count, size * (i + 1) / count});
    }
    result_row += size;
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].result.data && used[i] > jobs[i].result.rows) return used;
  }
  Buffer* scratch = workspace.ForBlocks(workers.threads);
  for (const Job& job : jobs) {
    for (int64_t i = 0; i < workers.threads; ++i) scratch[i].Reserve<char>(ScratchBytes(job));
  }

  // The padding tasks go last, so that each thread's share is the chunks that it has just sorted
  // and still has in its cache.
  const int64_t chunk_count = chunks.size();
  const auto has_result = [](const Job& job) { return job.result.data != nullptr; };
  const int64_t padded = std::any_of(jobs.begin(), jobs.end(), has_result) ? jobs.size() : 0;
  ParallelFor(workers, chunk_count + padded, [&](int64_t task, int64_t worker) {
    if (task >= chunk_count) return PadResult(jobs[task - chunk_count], used[task - chunk_count]);
    const Chunk& chunk = chunks[task];
    if (int32_t* out = chunk.job->result_rows) {
      const int32_t* rows = chunk.groups.rows;
      std::copy(rows + chunk.begin, rows + chunk.end, out + chunk.first_result_row + chunk.begin);
    }
    StepChunk(chunk, scratch[worker]);
  });
  return used;
}

}  // namespace jaxsparse
