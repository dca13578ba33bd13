"""Adapts a step made by `equinox.filter_jit`, which does not expose its jaxpr, for `check_step`."""

from collections.abc import Callable
from typing import Any

import jax

from .._types import Tree


def unfiltered(
    step: Any, args: tuple[Tree, ...], kwargs: dict[str, Tree]
) -> tuple[Callable[..., Tree], tuple[Tree, ...], dict[str, Tree]]:
    """Wraps a filtered step in a plain `jax.jit` that donates the same arguments.

    Args:
        step: The result of `equinox.filter_jit`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Returns:
        The jitted function, and the positional and keyword arguments for it. Those hold only the
        arrays, since the function closes over everything else.
    """
    import equinox as eqx

    def is_array(x: object) -> bool:
        return eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)

    arrays, static = eqx.partition((args, kwargs), is_array)

    def on_arrays(*args: Tree, **kwargs: Tree) -> Tree:
        args, kwargs = eqx.combine((args, kwargs), static)
        return eqx.filter(step(*args, **kwargs), is_array)

    donated = [i for i in range(len(args)) if (step.donate_rest if i else step.donate_first)]
    names = list(kwargs) if step.donate_rest else []
    return jax.jit(on_arrays, donate_argnums=donated, donate_argnames=names), arrays[0], arrays[1]
