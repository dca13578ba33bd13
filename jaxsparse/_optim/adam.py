"""Adam and AdamW."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._backend import Rule, Step
from .averages import Decay, squared
from .mechanism import Core, Lazy, Tail, as_state, full_state, step_tree
from .scaling import Rate, alone, with_decay_and_rate, with_rate
from .trees import Tree


def _adam(
    grad: Array,
    mu: Array,
    nu: Array,
    *,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: Array,
    corrections: tuple[Array, Array, Array],
    nesterov: bool = False,
) -> tuple[Array, Array, Array]:
    c1, c2, next_c1 = corrections
    mu, nu = b1.blend(mu, grad), b2.blend(nu, squared(grad))
    mu_hat = b1.blend(mu / next_c1, grad / c1) if nesterov else mu / c1
    return mu_hat / (jnp.sqrt(nu / c2 + eps_root) + eps), mu, nu


def _per_row_adam(
    grad: Array, mu: Array, nu: Array, count: Array, **hyper: Any
) -> tuple[Array, ...]:
    count = jnp.asarray(optax.safe_increment(count))
    own = bias_corrections(hyper["b1"], hyper["b2"], count)
    return *_adam(
        grad, mu, nu, corrections=tuple(c.astype(grad.dtype) for c in own), **hyper
    ), count


def _amsgrad(grad: Array, mu: Array, nu: Array, peak: Array, **hyper: Any) -> tuple[Array, ...]:
    """torch's form, which takes the maximum before correcting the bias."""
    _, mu, nu = _adam(grad, mu, nu, **hyper)
    c1, c2, _ = hyper["corrections"]
    peak = jnp.maximum(peak, nu)
    return mu / c1 / (jnp.sqrt(peak / c2) + hyper["eps"]), mu, nu, peak


def bias_corrections(b1: Decay, b2: Decay, count: Any) -> tuple[Any, Any, Any]:
    return b1.correction(count), b2.correction(count), b1.correction(count + 1.0)


ADAM = Rule("adam", _adam)
AMSGRAD = Rule("amsgrad", _amsgrad)
_NESTEROV = Rule("nesterov_adam", functools.partial(_adam, nesterov=True))
_PER_ROW = Rule("per_row_adam", _per_row_adam, per_row=(2,))
_PER_ROW_NESTEROV = Rule(
    "per_row_nesterov_adam", functools.partial(_per_row_adam, nesterov=True), per_row=(2,)
)


class PerRowAdamState(NamedTuple):
    """Adam's state, with each row's number of touches."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree
    row_count: Tree


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> Lazy:
    """The direction of `adam`, without the learning rate, for use in a chain.

    >>> tx = jaxsparse.scale_by_adam()
    >>> grad = jaxsparse.SparseRows([1], [4.0], (2,))
    >>> tx.update(grad, tx.init(jnp.zeros(2)))[0].to_dense().round(3).tolist()
    [0.0, 1.0]
    """
    return alone(_core(b1, b2, eps, eps_root, mu_dtype, nesterov, per_row_count=False))


def adam(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    per_row_count: bool = False,
) -> Lazy:
    """Lazy Adam: `optax.adam` on dense leaves, and on the touched rows of sparse ones.

        m = b1·m + (1 − b1)·g        v = b2·v + (1 − b2)·g²
        update = −η · (m / (1 − b1^t)) / (√(v / (1 − b2^t) + eps_root) + eps)

    Repeated rows are summed first. Untouched rows and their moments keep every bit, where optax
    would go on moving them. The state is optax's, in float32 for half-precision parameters.

    Args:
        learning_rate: η, a number or a schedule.
        b1: The decay of the mean.
        b2: The decay of the mean square.
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: The type in which m is stored.
        nesterov: Whether to look one step ahead with m.
        per_row_count: Whether t is each row's own number of touches, so that a row first seen late
            moves by η and not 3.2·η. This adds an int32 a row to the state.

    >>> tx, table = jaxsparse.adam(0.5), jnp.zeros(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(table))
    >>> jaxsparse.apply_updates(table, updates).round(3).tolist()
    [0.0, -0.5]
    """
    return with_rate(_core(b1, b2, eps, eps_root, mu_dtype, nesterov, per_row_count), learning_rate)


def adamw(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Rate = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    per_row_count: bool = False,
) -> Lazy:
    """Lazy AdamW: the update of `adam`, less η·weight_decay·w, on touched rows only.

    The other arguments are those of `adam`.

    Args:
        weight_decay: A number or a schedule.
        mask: Where to decay: a tree of booleans, or a function of the parameters that gives one.

    >>> tx, table = jaxsparse.adamw(0.5, weight_decay=0.5), jnp.ones(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [0.0], (2,)), tx.init(table), table)
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [1.0, 0.75]
    """
    core = _core(b1, b2, eps, eps_root, mu_dtype, nesterov, per_row_count)
    return with_decay_and_rate(core, weight_decay, mask, learning_rate)


def _core(
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    eps_root: ArrayLike,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    per_row_count: bool,
) -> Core:
    first, second = Decay.of(b1, "b1"), Decay.of(b2, "b2")
    hyper = {"b1": first, "b2": second, "eps": eps, "eps_root": eps_root}

    def init(params: Tree) -> Any:
        state = jnp.zeros((), jnp.int32), full_state(params, 0, mu_dtype), full_state(params, 0)
        if per_row_count:
            return PerRowAdamState(*state, full_state(params, 0, jnp.int32, per_row=True))
        return optax.ScaleByAdamState(*state)

    def update(updates: Tree, state: Any, params: Tree, tail: Tail) -> tuple[Tree, Any]:
        count = optax.safe_increment(state.count)
        trees = [as_state(state.mu, mu_dtype), as_state(state.nu)]
        if per_row_count:
            step = Step(_PER_ROW_NESTEROV if nesterov else _PER_ROW, hyper)
            trees.append(state.row_count)
        else:
            corrections = bias_corrections(first, second, count)
            step = Step(_NESTEROV if nesterov else ADAM, {**hyper, "corrections": corrections})
        updates, trees = step_tree(step, updates, params, trees, tail)
        return updates, type(state)(count, *trees)

    return Core(init, update)
