"""`flax.nnx`'s gradients, in which a table that is only looked up has a `SparseRows`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from . import _autodiff
from ._types import Mask, Tree, TreeDef

__all__ = ["grad", "value_and_grad"]

_Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    sparse: Mask = None,
    **options: object,
) -> Callable[..., Any]:
    """`nnx.value_and_grad`, with the sparse gradients of `jaxsparse.value_and_grad`.

    Batch statistics, random streams and other variables of the arguments change as they do there.
    Pass the gradients to an `nnx.Optimizer` that holds one of jaxsparse's optimizers.

    Args:
        f: The loss. Without it, this returns a decorator.
        argnums: The arguments to differentiate. An `nnx.DiffState` chooses variables other than
            `nnx.Param`.
        has_aux: Whether `f` returns `(loss, aux)`.
        sparse: As in `jaxsparse.value_and_grad`, for a tree like the gradients.
        **options: nnx's `graph` and `graph_updates`. `holomorphic` and `allow_int` must be false.

    >>> model = nnx.Embed(1000, 4, rngs=nnx.Rngs(0))
    >>> _, grads = jaxsparse.nnx.value_and_grad(lambda m: m(jnp.array([7])).sum())(model)
    >>> grads["embedding"].get_value()
    SparseRows(shape=(1000, 4), slots=1, dtype=float32)
    """
    return _transform(f, True, argnums, has_aux, sparse, options)


def grad(
    f: Callable[..., Any] | None = None,
    *,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    sparse: Mask = None,
    **options: object,
) -> Callable[..., Any]:
    """`nnx.grad`, with the arguments of `value_and_grad`.

    >>> model = nnx.Embed(3, 1, rngs=nnx.Rngs(0))
    >>> grads = jaxsparse.nnx.grad(lambda m: m(jnp.array([2, 2])).sum())(model)
    >>> grads["embedding"].get_value().to_dense().tolist()
    [[0.0], [0.0], [2.0]]
    """
    return _transform(f, False, argnums, has_aux, sparse, options)


def _transform(
    f: Callable[..., Any] | None,
    with_value: bool,
    argnums: _Argnums,
    has_aux: bool,
    sparse: Mask,
    options: dict[str, object],
) -> Callable[..., Any]:
    if f is None:
        return lambda f: _transform(f, with_value, argnums, has_aux, sparse, options)
    if isinstance(getattr(f, "__self__", None), nnx.Module):
        raise ValueError("f is a module's bound method. Pass Class.method, and then the module.")
    as_states = _gives_states(**options)
    listed = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    wanted = [x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, nnx.Param) for x in listed]
    if len({x.argnum for x in wanted}) < len(wanted):
        raise ValueError(f"argnums is {argnums}, which names an argument twice. List each once.")

    def loss(params: Tree, arguments: Tree) -> Tree:
        # Variables can change only in the trace that made them, so the loss gets copies.
        nodes, rebuild = _nodes_in(arguments)
        nodes = nnx.merge(*nnx.split(nodes), copy=True)
        args, kwargs = rebuild(nodes)
        for x, values in zip(
            wanted, params if isinstance(argnums, Sequence) else [params], strict=True
        ):
            args[x.argnum] = jax.tree.map(_put, args[x.argnum], values, is_leaf=_is_node)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(nodes))}
        result = f(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True, f must return a pair: (loss, aux).")
        value, aux = result if has_aux else (result, None)
        # Only what has changed is returned, since a returned table would be copied.
        after = nnx.to_flat_state(nnx.state(nodes))
        changed = {path: x for path, x in after if not _is_same(before.get(path), x)}
        return value, (aux, nnx.from_flat_state(changed))

    transform = _autodiff.value_and_grad if with_value else _autodiff.grad
    differentiate = transform(loss, has_aux=True, sparse=sparse)

    @functools.wraps(f)
    def differentiated(*args: Tree, **kwargs: Tree) -> Tree:
        if not all(-len(args) <= x.argnum < len(args) for x in wanted):
            raise TypeError(f"argnums is {argnums}. Pass the differentiated arguments by position.")
        params = tuple(
            _selected(args[x.argnum], x.filter) if as_states else args[x.argnum] for x in wanted
        )
        arguments = list(args), kwargs
        result = differentiate(params if isinstance(argnums, Sequence) else params[0], arguments)
        if with_value:
            (value, (aux, changed)), grads = result
            result = (value, aux) if has_aux else value, grads
        else:
            grads, (aux, changed) = result
            result = (grads, aux) if has_aux else grads
        nnx.update(_nodes_in(arguments)[0], changed)
        return result

    return differentiated


def _gives_states(graph: object = None, graph_updates: object = None, **others: object) -> bool:
    """Whether a module's gradient is a State, as it is by default, or another module."""
    for name, value in others.items():
        if value or name not in ("holomorphic", "allow_int", "reduce_axes"):
            raise TypeError(f"{name}={value!r} is not supported. Leave it out, or use nnx.grad.")
    graph = nnx.set_graph_mode.current_value() if graph is None else graph
    updates = nnx.set_graph_updates.current_value() if graph_updates is None else graph_updates
    return bool(graph and updates)


def _is_node(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _nodes_in(tree: Tree) -> tuple[list[Tree], Callable[[list[Tree]], Tree]]:
    """The modules and variables in a tree, and a function that puts others in their places."""
    structure: TreeDef
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_node)

    def rebuild(nodes: list[Tree]) -> Tree:
        new = iter(nodes)
        return structure.unflatten(next(new) if _is_node(x) else x for x in leaves)

    return list(filter(_is_node, leaves)), rebuild


def _selected(argument: Tree, kind: nnx.filterlib.Filter) -> Tree:
    def select(x: Tree) -> Tree:
        return nnx.state(x, kind) if isinstance(x, nnx.Pytree) else x

    return jax.tree.map(select, argument, is_leaf=_is_node)


def _put(x: Tree, values: Tree) -> Tree:
    if not _is_node(x):
        return values
    nnx.update(x, nnx.state(values) if isinstance(values, nnx.Pytree) else values)
    return x


def _is_same(old: list[jax.Array] | None, new: Tree) -> bool:
    return old is not None and list(map(id, old)) == list(map(id, jax.tree.leaves(new)))
