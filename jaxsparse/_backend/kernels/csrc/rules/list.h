// Lists every rule that has a kernel. Kernels() in step/rule_pass.h is built from this list.
#pragma once

#include <tuple>

#include "rules/average.h"
#include "rules/exact.h"
#include "rules/lazy.h"

namespace jaxsparse {

// clang-format off
template <class T>
using RuleList = std::tuple<
    Identity<T>,
    Momentum<T, /*kNesterov=*/false>,
    Momentum<T, /*kNesterov=*/true>,
    Adam<T, /*kNesterov=*/false>,
    Adam<T, /*kNesterov=*/true>,
    PerRowAdam<T, /*kNesterov=*/false>,
    PerRowAdam<T, /*kNesterov=*/true>,
    Adagrad<T, /*kEpsInSqrt=*/true>,
    Adagrad<T, /*kEpsInSqrt=*/false>,
    RowwiseAdagrad<T>,
    PartialRowwiseAdam<T>,
    RowwiseRmsprop<T>,
    Ftrl<T>,
    CatchUpAverage<T>,
    CatchUp<T>,
    ExactAdamW<T>>;
// clang-format on

}  // namespace jaxsparse
