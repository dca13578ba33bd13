// Implements step/pooled_gradient.h.
#include "step/pooled_gradient.h"

#include <algorithm>
#include <cstring>

namespace jaxsparse {
namespace {

using Gradients = std::vector<PooledGradient>;

int64_t FirstId(const PooledGradient& g) { return g.bags.Start(g.first_bag); }

int64_t IdCount(const PooledGradient& g) {
  return g.bags.Start(g.first_bag + g.values.rows) - FirstId(g);
}

// Lays out the arrays that one table's entries need, as offsets in bytes from a common base. An
// array that the entries do not need, or that they borrow from their one gradient, has offset -1.
struct Layout {
  int64_t id_count = 0, bag_count = 0;
  int64_t source, ids = -1, weights = -1, values = -1;

  // Places the arrays at `end`, and advances `end` past them.
  Layout(const Gradients& gradients, Type compute_dtype, int64_t& end) {
    const auto take = [&end](int64_t bytes) {
      const int64_t start = end;
      end += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
      return start;
    };
    const bool several = gradients.size() > 1;
    bool computes_weights = false;
    for (const PooledGradient& g : gradients) {
      id_count += IdCount(g), bag_count += g.values.rows;
      computes_weights |= g.mean || (several && g.bags.weights);
    }
    const Matrix& first = gradients[0].values;
    source = take(id_count * sizeof(int32_t));
    if (computes_weights) weights = take(id_count * SizeOf(compute_dtype));
    if (several) ids = take(id_count * sizeof(int32_t));
    if (several) values = take(bag_count * first.width * SizeOf(first.type));
  }
};

// Writes for each id of `g` the number of its bag's row, counting from `first_row`.
void FillSource(const PooledGradient& g, int32_t first_row, int32_t* source) {
  const Bags bags = g.bags;
  int64_t begin = FirstId(g);
  for (int64_t row = 0; row < g.values.rows; ++row) {
    const int64_t end = bags.Start(g.first_bag + row + 1);
    // A vectorized fill costs more to set up than a bag of one id costs in all.
    if (end - begin == 1) {
      *source++ = first_row + row;
    } else {
      source = std::fill_n(source, end - begin, static_cast<int32_t>(first_row + row));
    }
    begin = end;
  }
}

// Writes the factor of each id of `g`, in the compute dtype T.
template <class T>
void FillWeights(const PooledGradient& g, char* out) {
  T* weights = reinterpret_cast<T*>(out);
  if (g.bags.weights && !g.mean) {
    std::copy_n(static_cast<const T*>(g.bags.weights) + FirstId(g), IdCount(g), weights);
    return;
  }
  for (int64_t bag = g.first_bag; bag < g.first_bag + g.values.rows; ++bag) {
    const T size = g.mean ? std::max<int64_t>(g.bags.SizeWithoutPadding(bag), 1) : 1;
    weights = std::fill_n(weights, g.bags.Start(bag + 1) - g.bags.Start(bag), 1 / size);
  }
}

// Fills the arrays of `layout`, which lie at `base`, and returns the entries that use them.
Entries Factor(const Gradients& gradients, Type compute_dtype, const Layout& layout, char* base) {
  const PooledGradient& first = gradients[0];
  const int64_t weight_bytes = SizeOf(compute_dtype);
  auto* source = reinterpret_cast<int32_t*>(base + layout.source);
  Entries entries{layout.id_count, first.bags.ids + FirstId(first), source, first.values, {}};
  if (layout.ids >= 0) entries.ids = reinterpret_cast<int32_t*>(base + layout.ids);
  if (layout.values >= 0) {
    entries.values = {base + layout.values, first.values.type, layout.bag_count,
                      first.values.width};
  }
  if (layout.weights >= 0) {
    entries.weights = {base + layout.weights, compute_dtype, layout.id_count, 1};
  } else if (first.bags.weights) {
    char* borrowed = static_cast<char*>(const_cast<void*>(first.bags.weights));
    entries.weights = {borrowed + FirstId(first) * weight_bytes, compute_dtype, layout.id_count, 1};
  }

  const auto fill_weights = compute_dtype == Type::kF64 ? FillWeights<double> : FillWeights<float>;
  int64_t id = 0, row = 0;
  for (const PooledGradient& g : gradients) {
    FillSource(g, row, source + id);
    if (layout.weights >= 0) fill_weights(g, entries.weights.Row(id));
    if (layout.ids >= 0) {
      std::copy_n(g.bags.ids + FirstId(g), IdCount(g),
                  reinterpret_cast<int32_t*>(base + layout.ids) + id);
    }
    for (int64_t i = 0; layout.values >= 0 && i < g.values.rows; ++i) {
      std::memcpy(entries.values.Row(row + i), g.values.Row(i), entries.values.row_bytes);
    }
    id += IdCount(g), row += g.values.rows;
  }
  return entries;
}

}  // namespace

void FactorGradients(const std::vector<Gradients>& gradients, std::vector<Job>& jobs,
                     Buffer& memory, const Pool& pool) {
  std::vector<Layout> layouts;
  int64_t bytes = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    layouts.emplace_back(gradients[i], jobs[i].compute_dtype, bytes);
  }
  char* base = memory.Reserve<char>(bytes);
  ParallelFor(pool.AtMost(bytes / kBytesPerThread), gradients.size(), [&](int64_t i, int64_t) {
    jobs[i].grad = Factor(gradients[i], jobs[i].compute_dtype, layouts[i], base);
  });
}

}  // namespace jaxsparse
