// Implements step/hot_rows.h.
#include "step/hot_rows.h"

#include <algorithm>
#include <numeric>

#include "base/sum.h"

namespace jaxsparse {
namespace {

constexpr int64_t kPieceEntries = 4096;
// Pieces take a parallel loop of their own, which a shorter run would not repay.
constexpr int64_t kHotEntries = 2 * kPieceEntries;

}  // namespace

std::vector<int64_t> FindHotRows(const Job& job, const Groups& groups) {
  std::vector<int64_t> found;
  const Runs& runs = groups.runs;
  if (!runs.starts || !job.grad.values.data) return found;
  // A hot run holds an entry whose position is a multiple of kHotEntries, so only those are tried.
  for (int64_t entry = 0; entry < runs.entries; entry += kHotEntries) {
    const uint32_t* end = std::upper_bound(runs.starts, runs.starts + runs.size, entry);
    const int64_t number = end - runs.starts - 1;
    const bool is_new = found.empty() || found.back() != number;
    if (end[0] - end[-1] >= kHotEntries && is_new) found.push_back(number);
  }
  return found;
}

HotRow::HotRow(const Job& job, const Groups& groups, int64_t number)
    : values_(job.grad.values),
      run_(groups.runs.Slice(number, 1)),
      row_(groups.rows + number),
      job_(job),
      order_((run_.starts[1] - run_.starts[0] + kPieceEntries - 1) / kPieceEntries) {
  std::iota(order_.begin(), order_.end(), 0);
  starts_[1] = Pieces();
  char* sums = sums_.Reserve<char>(Pieces() * values_.width * SizeOf(job.compute_dtype));
  job_.grad = {Pieces(), nullptr, nullptr, {sums, job.compute_dtype, Pieces(), values_.width}, {}};
}

void HotRow::SumPiece(int64_t piece) const {
  const int64_t begin = run_.starts[0] + piece * kPieceEntries;
  const int64_t end = std::min<int64_t>(begin + kPieceEntries, run_.starts[1]);
  const uint32_t starts[] = {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)};
  const Runs runs{1, starts, run_.order, run_.weights, end};
  const Matrix& sums = job_.grad.values;
  sums.type == Type::kF64 ? SumPieceAs(runs, RowOf(sums, piece, Full<double>{}))
                          : SumPieceAs(runs, RowOf(sums, piece, Full<float>{}));
}

template <class T>
void HotRow::SumPieceAs(const Runs& piece, T* sum) const {
  SumPassOf<T>(values_)(values_, piece, {}, sum, values_.width);
}

Chunk HotRow::Step(int64_t result_row) const {
  return {&job_, {row_, {1, starts_, order_.data(), nullptr, Pieces()}}, result_row, 0, 1};
}

}  // namespace jaxsparse
