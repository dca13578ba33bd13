"""Answers the question: which arrays of a backward pass are just some rows of a larger array?

A recommender concatenates the sums of its tables, so the backward pass splits one wide gradient into
a part for each table. A kernel needs contiguous operands, so XLA would copy each part. But viewed as a
matrix of rows of the tables' width, the wide gradient can serve every table as its factored values,
with a `source` that picks the table's own rows. The step then reads it where it is.

Only a table whose whole gradient is one such part takes this form. Adding anything to it would copy
the wide array once for each table.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ... import _backend
from ..._jaxprs import RESHAPES, SPLITS, dtype_of, shape_of
from .values import Part, Scatter, ScatterSum, Value, is_zero

_FEWEST_PARTS = 4  # A few large copies cost little, and strided rows are a little slower to read.


def with_parts(eqn: JaxprEqn, inputs: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
    """Returns an equation's results, each with its description as a `Part` if it has one."""
    name = eqn.primitive.name
    if name in SPLITS:
        parts = _split(eqn, inputs[0].array)
    elif name in _RULES and any(x.part for x in inputs):
        parts = [_RULES[name](eqn, *inputs)]
    elif name == "scatter-add" and inputs[2].part:
        return [results[0]._replace(in_place=_scatter_add(eqn, inputs[0], inputs[2], results[0]))]
    else:
        return results
    return [x._replace(part=part) for x, part in zip(results, parts, strict=True)]


def _split(eqn: JaxprEqn, whole: Array) -> list[Part | None]:
    shape, axis = shape_of(eqn.invars[0]), int(eqn.params["axis"])
    sizes = list(eqn.params.get("sizes", ()))
    is_last = axis == len(shape) - 1
    width = sizes[-1] if is_last and sizes else shape[-1]
    if (
        len(eqn.outvars) < _FEWEST_PARTS
        or (is_last and not sizes)
        or any(map(jax.export.is_symbolic_dim, shape))
        or not 0 < math.prod(shape) <= _backend.MAX_ROWS
        or width == 0
        or shape[-1] % width
        or not jnp.issubdtype(dtype_of(eqn.invars[0]), jnp.floating)
        # Devices would exchange the wide array for each table, and XLA's forms would concatenate it.
        or not jax.sharding.get_abstract_mesh().empty
        or _backend.mesh_of(whole)
        or not _backend.runs_on_kernels()
    ):
        return [None] * len(eqn.outvars)
    matrix = jnp.reshape(whole, (-1, width))
    numbers = lax.iota(jnp.int32, len(matrix)).reshape(*shape[:-1], -1)
    if not is_last:
        rows = numbers[..., 0]
        pieces = lax.split(rows, sizes, axis) if sizes else jnp.unstack(rows, axis=axis)
        return [Part(matrix, piece) for piece in pieces]
    return [
        Part(matrix, numbers[..., start // width]) if size == width and start % width == 0 else None
        for start, size in zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False)
    ]


def _reshape(eqn: JaxprEqn, x: Value, *_: Value) -> Part | None:
    shape = shape_of(eqn.outvars[0])
    keeps_rows = shape[-1:] == shape_of(eqn.invars[0])[-1:]
    is_transposed = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if x.part is None or is_transposed or not keeps_rows:
        return None
    return x.part._replace(numbers=x.part.numbers.reshape(shape[:-1]))


def _broadcast(eqn: JaxprEqn, x: Value, *_: Value) -> Part | None:
    shape, (*others, last) = shape_of(eqn.outvars[0]), eqn.params["broadcast_dimensions"]
    if x.part is None or last != len(shape) - 1 or shape[-1] != x.part.matrix.shape[1]:
        return None
    return x.part._replace(numbers=lax.broadcast_in_dim(x.part.numbers, shape[:-1], others))


def _convert(eqn: JaxprEqn, x: Value) -> Part | None:
    """Keeps a part through a cast that changes none of its numbers, as to float32 and back."""
    assert x.part is not None
    dtype = x.part.matrix.dtype
    return x.part if dtype_of(eqn.outvars[0]) in (dtype, _backend.widen(dtype)) else None


def _select(eqn: JaxprEqn, which: Value, *cases: Value) -> Part | None:
    """Describes a choice between whole rows of a part and zeros."""
    shape = shape_of(eqn.outvars[0])
    mask = which.product and which.product.only_factor
    if not mask or len(shape) - 1 in mask.sizes or dtype_of(eqn.invars[0]) != jnp.bool_:
        return None
    for flag in (True, False):
        if (part := cases[flag].part) and is_zero(cases[not flag].sparsity):
            kept = mask.over(tuple(range(len(shape) - 1))) == flag
            return part._replace(numbers=jnp.where(kept, part.numbers, -1))
    return None


def _scatter_add(eqn: JaxprEqn, operand: Value, updates: Value, result: Value) -> ScatterSum | None:
    """Describes whole rows that are added to a matrix of zeros, with a part as their values."""
    part, shape = updates.part, shape_of(eqn.outvars[0])
    assert part is not None
    whole_rows = lax.ScatterDimensionNumbers((part.numbers.ndim,), (0,), (0,))
    if (
        eqn.params["dimension_numbers"] != whole_rows
        or dtype_of(eqn.outvars[0]) != part.matrix.dtype
        or shape[1:] != part.matrix.shape[1:]
        or not is_zero(operand.sparsity)
        or not isinstance(result.sparsity, ScatterSum)
    ):
        return None
    (scatter,) = result.sparsity.scatters
    return ScatterSum((Scatter(scatter.indices, part.matrix, True, part.numbers.reshape(-1)),))


_RULES: dict[str, Callable[..., Part | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _convert,
    "select_n": _select,
}
