// Implements step/schedule.h with two main parallel loops: one groups the ids, and one steps the
// rows. Many threads first partition the ids, and hot rows are summed between the two loops.
// Everything is allocated before the last loop, which is the only one to write the jobs' arrays.
#include "step/schedule.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <utility>

#include "base/buffer.h"
#include "base/partition.h"
#include "step/group.h"
#include "step/hot_rows.h"
#include "step/row_loop.h"

namespace jaxsparse {
namespace {

constexpr int64_t kIdsPerThread = 4096;  // For fewer, waking a thread costs more than it saves.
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
    for (const Buffer& memory : kept_.keys) bytes += memory.Bytes();
    if (bytes > kMaxKeptBytes) kept_ = {};
  }

  GroupMemory* ForGroups(size_t parts) { return AtLeast(kept_.groups, parts); }
  SortMemory* ForSorts(size_t workers) { return AtLeast(kept_.sorts, workers); }
  Buffer* ForBlocks(size_t workers) { return AtLeast(kept_.blocks, workers); }
  Buffer* ForPartitions(size_t jobs) { return AtLeast(kept_.keys, jobs); }

 private:
  struct Kept {
    std::vector<GroupMemory> groups;
    std::vector<SortMemory> sorts;
    std::vector<Buffer> blocks, keys;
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
  const Partition* partition;  // Holds the keys as its range `number`, or is null to scan the ids.
  int number;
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
  std::vector<Partition> partitions;
  partitions.reserve(jobs.size());  // The parts point into it.
  Buffer* keys = workspace.ForPartitions(jobs.size());
  for (const Job& job : jobs) {
    const Entries& grad = job.grad;
    const int64_t share = (workers.threads * IdsToSort(job) + ids / 2) / std::max<int64_t>(ids, 1);
    const int count = std::max<int64_t>(share, 1);
    const auto bounds = SplitRows(grad.ids, grad.count, job.table_rows, count);
    const Partition* partition = nullptr;
    if (count > kMostScannedParts) {
      partition = &partitions.emplace_back(grad.ids, PayloadsOf(grad), grad.count, bounds, *keys++);
    }
    for (int i = 0; i < count; ++i) {
      parts.push_back({&job, bounds[i], bounds[i + 1], partition, i, {}});
    }
  }
  if (!partitions.empty()) Partition::Deal(partitions, workers);
  GroupMemory* memory = workspace.ForGroups(parts.size());
  SortMemory* scratch = workspace.ForSorts(workers.threads);
  ParallelFor(workers, parts.size(), [&](int64_t i, int64_t worker) {
    Part& part = parts[i];
    const Job& job = *part.job;
    if (job.Has(kSummed)) {
      part.groups = AlreadyGrouped(job.grad, job.table_rows);
    } else if (const Partition* dealt = part.partition) {
      part.groups = GroupKeys(job.grad, dealt->Keys(part.number), dealt->Size(part.number),
                              part.low, part.high, scratch[worker], memory[i]);
    } else {
      part.groups = Group(job.grad, part.low, part.high, scratch[worker], memory[i]);
    }
  });
  return parts;
}

// Estimates the memory traffic of stepping `chunk`, which is the measure for dividing the work.
int64_t BytesTouched(const Chunk& chunk) {
  const Job& job = *chunk.job;
  const uint32_t* starts = chunk.groups.runs.starts;
  const int64_t rows = chunk.end - chunk.begin;
  const int64_t entries = starts ? starts[chunk.end] - starts[chunk.begin] : rows;
  int64_t row_bytes = job.param.row_bytes + job.result.row_bytes;
  for (const Matrix& state : job.state) row_bytes += state.row_bytes;
  return rows * row_bytes + entries * job.grad.values.width * SizeOf(job.grad.values.type);
}

// Appends to `chunks` the rows of `whole`, cut into at most `count` chunks of about equal traffic.
void Cut(const Chunk& whole, int64_t count, std::vector<Chunk>& chunks) {
  const int64_t bytes = BytesTouched(whole);
  Chunk done = whole;  // The rows that are cut off so far.
  done.end = whole.begin;
  for (int64_t i = 1; done.end < whole.end; ++i) {
    const int64_t begin = done.end;
    int64_t low = i < count ? begin + 1 : whole.end, high = whole.end;
    while (low < high) {
      done.end = (low + high) / 2;
      BytesTouched(done) < bytes / count* i ? low = done.end + 1 : high = done.end;
    }
    chunks.push_back({whole.job, whole.groups, whole.first_result_row, begin, done.end = low});
  }
}

void SumPieces(const std::list<HotRow>& hot_rows, const Pool& pool) {
  std::vector<std::pair<const HotRow*, int64_t>> pieces;
  for (const HotRow& row : hot_rows) {
    for (int64_t piece = 0; piece < row.Pieces(); ++piece) pieces.push_back({&row, piece});
  }
  ParallelFor(pool, pieces.size(),
              [&](int64_t i, int64_t) { pieces[i].first->SumPiece(pieces[i].second); });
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
  std::list<HotRow> hot_rows;
  std::vector<Chunk> stretches;  // The hot rows, and the stretches of other rows between them.
  std::vector<int64_t> used(jobs.size(), 0);
  for (const Part& part : parts) {
    int64_t& result_row = used[part.job - jobs.data()];
    int64_t begin = 0;
    for (const int64_t hot : FindHotRows(*part.job, part.groups)) {
      stretches.push_back({part.job, part.groups, result_row, begin, hot});
      stretches.push_back(
          hot_rows.emplace_back(*part.job, part.groups, hot).Step(result_row + hot));
      begin = hot + 1;
    }
    stretches.push_back({part.job, part.groups, result_row, begin, part.groups.runs.size});
    result_row += part.groups.runs.size;
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].result.data && used[i] > jobs[i].result.rows) return used;
  }
  if (!hot_rows.empty()) SumPieces(hot_rows, pool);

  int64_t bytes = 0;
  for (const Chunk& stretch : stretches) bytes += BytesTouched(stretch);
  const Pool workers = pool.AtMost(bytes / kBytesPerThread);
  const int64_t wanted = ChunkCount(workers, bytes);
  std::vector<Chunk> chunks;
  for (const Chunk& stretch : stretches) {
    Cut(stretch, BytesTouched(stretch) * wanted / (bytes + 1) + 1, chunks);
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
