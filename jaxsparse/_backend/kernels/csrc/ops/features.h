// Looks up the features of a batch, each in its own table, with one parallel loop for all of them.
//
// The batch lists its bags input by input, with equally many bags for each input. A feature reads
// one input, and owns a range of columns in a matrix that has a row for each bag of an input.
#pragma once

#include <cstdint>
#include <vector>

#include "base/matrix.h"
#include "base/parallel.h"
#include "ops/lookup.h"

namespace jaxsparse {

// Says where a feature's bags and columns are, and how its bags are pooled.
struct Placement {
  int64_t input, column;
  int64_t mean;  // If not 0, a bag's sum is divided by its number of ids that are not padding.
                 // Any weights of its ids must then be 1.

  // Returns a view of the feature's `width` columns of `all`.
  Matrix Columns(Matrix all, int64_t width) const {
    all.data += column * SizeOf(all.type), all.width = width;
    return all;
  }
};

// Describes one feature. No two features may read the same input.
struct Feature {
  Matrix table;
  Placement placement;
  int64_t padding;  // The id to leave out of every bag, or -1.
};

// Points to the caller's ids, which have not been checked.
struct RawIds {
  const char* data;
  bool is_int64;

  // Copies the ids at positions [begin, end) to the same positions of `out`, with -1 for `padding`.
  // Returns false if any is not in [0, table_rows).
  bool Narrow(int64_t begin, int64_t end, int64_t table_rows, int64_t padding, int32_t* out) const;
};

// Checks and narrows each feature's ids from `raw` into `narrowed`, which is the memory of
// `bags.ids`, and writes the pooled bags to the feature's columns of `pooled`. Returns false if an
// id lies outside its table. The dtypes are those of SumBags, and the offsets must not decrease.
bool PoolFeatures(const std::vector<Feature>& features, RawIds raw, int32_t* narrowed,
                  const Bags& bags, const Matrix& pooled, const Pool& pool);

// Writes to dots[i], for each id i of each feature, the dot product of the id's row with its bag's
// row of the feature's columns of `other`. Padding gives zero. `dots` has the dtype of `other`.
void DotFeatures(const std::vector<Feature>& features, const Bags& bags, const Matrix& other,
                 char* dots, const Pool& pool);

}  // namespace jaxsparse
