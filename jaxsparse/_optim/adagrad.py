"""Implements Adagrad, with ε inside the square root as in optax, or outside it as in torch."""

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from .._backend import Rule, Slot
from .core.averages import squared
from .core.transform import Preconditioner, SparseTransformation, precondition
from .scaling import Rate, alone, with_rate


def _adagrad(grad: Array, total: Array, *, eps: Array) -> tuple[Array, Array]:
    total += squared(grad)
    return jnp.where(total.real > 0, lax.rsqrt(total + eps), 0) * grad, total


def _adagrad_eps_outside(grad: Array, total: Array, *, eps: Array) -> tuple[Array, Array]:
    total += squared(grad)
    root = jnp.sqrt(total) + eps
    return jnp.where(root.real > 0, 1 / root, 0) * grad, total


_SLOTS = (Slot("sum_of_squares"),)
_ADAGRAD = Rule(_adagrad, _SLOTS, {"eps": 1}, kernel="adagrad")
ADAGRAD_EPS_OUTSIDE = Rule(_adagrad_eps_outside, _SLOTS, {"eps": 1}, kernel="adagrad_eps_outside")


def scale_by_rss(
    initial_accumulator_value: ArrayLike = 0.1, eps: ArrayLike = 1e-7, *, eps_in_sqrt: bool = True
) -> SparseTransformation:
    """Scales gradients by the root of their summed squares: `adagrad` without the learning rate.

    Args:
        initial_accumulator_value: The initial sum of squares.
        eps: Keeps the divisor away from zero.
        eps_in_sqrt: Whether `eps` is added under the root, as in optax, or to the root, as in
            torch.

    Returns:
        A transformation for use in a chain, with the state of `optax.scale_by_rss`.

    >>> tx = jaxsparse.scale_by_rss(0.0)
    >>> grad = jaxsparse.SparseRows([1], [4.0], (2,))
    >>> tx.update(grad, tx.init(jnp.zeros(2)))[0].to_dense().round(3).tolist()
    [0.0, 1.0]
    """
    return alone(_preconditioner(initial_accumulator_value, eps, eps_in_sqrt))


def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> SparseTransformation:
    """Builds Adagrad, which steps only the touched rows of a sparse gradient.

        a += g²        update = −η · g / √(a + eps)

    Repeated rows are summed first. A zero gradient changes nothing in Adagrad, so the result equals
    that of `optax.adagrad` on dense gradients.

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", JMLR 2011.

    Args:
        learning_rate: η, a number or a schedule.
        initial_accumulator_value: The initial value of a.
        eps: Keeps the divisor away from zero.
        eps_in_sqrt: Whether `eps` is added under the root. `False` gives torch's form, g / (√a +
            eps).

    Returns:
        A transformation with the state of `optax.adagrad`, in float32 for half-precision
        parameters.

    >>> tx, table = jaxsparse.adagrad(0.5, 0.0), jnp.zeros(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(table))
    >>> jaxsparse.apply_updates(table, updates).round(3).tolist()
    [0.0, -0.5]
    """
    return with_rate(_preconditioner(initial_accumulator_value, eps, eps_in_sqrt), learning_rate)


def _preconditioner(initial: ArrayLike, eps: ArrayLike, eps_in_sqrt: bool) -> Preconditioner:
    rule = _ADAGRAD if eps_in_sqrt else ADAGRAD_EPS_OUTSIDE
    return precondition(rule, optax.ScaleByRssState, {"eps": eps}, init={"sum_of_squares": initial})
