"""Adapts equinox's filtered gradients, so that a table that is only looked up gets a `SparseRows`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jax import Array

from . import _autodiff, _optim
from ._types import Mask, Params, Tree, Updates

__all__ = ["apply_updates", "filter_grad", "filter_value_and_grad"]


def filter_value_and_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, sparse: Mask = None
) -> Callable[..., Any]:
    """Differentiates a loss like `eqx.filter_value_and_grad`, but with sparse gradients for tables.

    `jaxsparse.value_and_grad` describes which leaves get a `SparseRows`.

    Args:
        fun: The loss. It is differentiated with respect to the floating-point arrays in its first
            argument, the model. If `fun` is omitted, a decorator is returned.
        has_aux: Whether `fun` returns `(loss, aux)`.
        sparse: As in `jaxsparse.value_and_grad`, for a tree like the model.

    Returns:
        A function with the arguments of `fun` that returns `(loss, grads)`, or
        `((loss, aux), grads)` with `has_aux`. `grads` is a tree like the model, with `None` for
        each leaf that is not a floating-point array.

    >>> model = eqx.nn.Embedding(weight=jnp.ones((1000, 4)))
    >>> _, grads = jaxsparse.equinox.filter_value_and_grad(lambda m: m(jnp.array(7)).sum())(model)
    >>> grads.weight
    SparseRows(shape=(1000, 4), slots=1, dtype=float32)
    """
    return _filtered(_autodiff.value_and_grad, fun, has_aux=has_aux, sparse=sparse)


def filter_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, sparse: Mask = None
) -> Callable[..., Any]:
    """Differentiates a loss like `eqx.filter_grad`, but with sparse gradients for tables.

    Args:
        fun: The loss, as in `filter_value_and_grad`. If it is omitted, a decorator is returned.
        has_aux: Whether `fun` returns `(loss, aux)`.
        sparse: As in `jaxsparse.value_and_grad`, for a tree like the model.

    Returns:
        A function with the arguments of `fun` that returns `grads`, or `(grads, aux)` with
        `has_aux`.

    >>> jaxsparse.equinox.filter_grad(lambda m: m[0][jnp.array([1])].sum())([jnp.ones(9), "name"])
    [SparseRows(shape=(9,), slots=1, dtype=float32), None]
    """
    return _filtered(_autodiff.grad, fun, has_aux=has_aux, sparse=sparse)


def apply_updates(model: Params, updates: Updates, *, key: Array | None = None) -> Params:
    """Adds updates to a model like `eqx.apply_updates`, but also accepts `SparseRows`.

    Args:
        model: A pytree, which may have leaves that are not arrays.
        updates: The same tree, of dense arrays, `SparseRows` and `None`. `None` leaves a leaf
            unchanged.
        key: A random key for rounding half-precision leaves stochastically, as in
            `jaxsparse.apply_updates`.

    Returns:
        The updated model.

    >>> updates = [jaxsparse.SparseRows([1], [2.0], (2,)), None]
    >>> jaxsparse.equinox.apply_updates([jnp.ones(2), "name"], updates)
    [Array([1., 3.], dtype=float32), 'name']
    """
    return _optim.apply_updates(model, updates, key=key)


def _filtered(
    transform: Callable[..., Callable[..., Tree]], fun: Callable[..., Any] | None, **options: Tree
) -> Callable[..., Any]:
    """Applies `transform` to `fun`, differentiating only the inexact arrays of the first argument."""
    if fun is None:
        return functools.partial(_filtered, transform, **options)

    def loss(arrays: Params, rest: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        return fun(eqx.combine(arrays, rest), *args, **kwargs)

    differentiate = transform(loss, **options)

    @functools.wraps(fun)
    def differentiated(model: Params, /, *args: Tree, **kwargs: Tree) -> Tree:
        return differentiate(*eqx.partition(model, eqx.is_inexact_array), *args, **kwargs)

    return differentiated
