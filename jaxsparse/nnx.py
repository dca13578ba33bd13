"""Adapts the gradients of `flax.nnx`, so that a table that is only looked up gets a `SparseRows`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from . import _autodiff
from ._types import Mask, Tree, TreeDef

__all__ = ["grad", "value_and_grad"]

_Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]
_Rebuild = Callable[[list[Tree]], Tree]

# Names the update context in which nnx matches the loss's copies of the modules with the caller's.
_TAG = "jaxsparse.nnx"


def value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    sparse: Mask = None,
    **options: object,
) -> Callable[..., Any]:
    """Differentiates a loss like `nnx.value_and_grad`, but with sparse gradients for tables.

    `jaxsparse.value_and_grad` describes which leaves get a `SparseRows`. Batch statistics, random
    streams and the loss's other changes to its modules take effect as under `nnx.value_and_grad`.
    Pass the gradients to an `nnx.Optimizer` that holds one of jaxsparse's optimizers.

    Args:
        f: The loss. If it is omitted, a decorator is returned.
        argnums: The arguments to differentiate. Use an `nnx.DiffState` to choose variables other
            than `nnx.Param`.
        has_aux: Whether `f` returns `(loss, aux)`.
        sparse: As in `jaxsparse.value_and_grad`, for a tree like the gradients.
        **options: nnx's `graph` and `graph_updates`. `holomorphic` and `allow_int` must be false.

    Returns:
        A function with the arguments of `f` that returns `(loss, grads)`, or `((loss, aux), grads)`
        with `has_aux`.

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
    """Differentiates a loss like `nnx.grad`, but with sparse gradients for tables.

    Args:
        f: The loss. If it is omitted, a decorator is returned.
        argnums: The arguments to differentiate, as in `value_and_grad`.
        has_aux: Whether `f` returns `(loss, aux)`.
        sparse: As in `jaxsparse.value_and_grad`, for a tree like the gradients.
        **options: As in `value_and_grad`.

    Returns:
        A function with the arguments of `f` that returns `grads`, or `(grads, aux)` with `has_aux`.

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
    """Implements `value_and_grad` if `with_value` is set, and otherwise `grad`.

    nnx modules are mutable, but jaxsparse differentiates pure functions. So `f` runs on copies of
    the modules, what it changes comes back as auxiliary output, and that is then written to the
    caller's modules.
    """
    if f is None:
        return lambda f: _transform(f, with_value, argnums, has_aux, sparse, options)
    if isinstance(getattr(f, "__self__", None), nnx.Module):
        raise ValueError(
            "f is a bound method of an nnx.Module. Pass the unbound Class.method as f, and give the "
            "module as the first argument of the call."
        )
    as_states = _gives_states(**options)
    listed = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    diff_states = [
        x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, nnx.Param) for x in listed
    ]
    if len({x.argnum for x in diff_states}) < len(diff_states):
        raise ValueError(f"argnums is {argnums}, which names an argument twice. List each once.")

    def loss(params: Tree, split: tuple[nnx.GraphDef[Any], nnx.State], rebuild: _Rebuild) -> Tree:
        # nnx lets a variable change only in the trace that created it, so `f` gets copies.
        with nnx.merge_context(_TAG, True) as context:
            nodes = context.merge(*split)
        args, kwargs = rebuild(nodes)
        for x, values in zip(
            diff_states, params if isinstance(argnums, Sequence) else [params], strict=True
        ):
            args[x.argnum] = jax.tree.map(_put, args[x.argnum], values, is_leaf=_is_node)
        changes = _watch(nodes)
        result = f(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True, f must return a pair: (loss, aux).")
        value, aux = result if has_aux else (result, None)
        return value, (aux, changes())

    transform = _autodiff.value_and_grad if with_value else _autodiff.grad
    differentiate = transform(loss, has_aux=True, sparse=sparse)

    @functools.wraps(f)
    def differentiated(*args: Tree, **kwargs: Tree) -> Tree:
        if not all(-len(args) <= x.argnum < len(args) for x in diff_states):
            raise TypeError(
                f"argnums is {argnums}, but the call has {len(args)} positional arguments. Pass the "
                "differentiated arguments by position."
            )
        params = tuple(
            _selected(args[x.argnum], x.filter) if as_states else args[x.argnum]
            for x in diff_states
        )
        params = params if isinstance(argnums, Sequence) else params[0]
        nodes, rebuild = _nodes_in((list(args), kwargs))
        with nnx.update_context(_TAG):
            with nnx.split_context(_TAG) as context:
                split = context.split(nodes)
            if with_value:
                (value, (aux, changes)), grads = differentiate(params, split, rebuild)
                result = (value, aux) if has_aux else value, grads
            else:
                grads, (aux, changes) = differentiate(params, split, rebuild)
                result = (grads, aux) if has_aux else grads
            changes.write_to(nodes, split[1])
        return result

    return differentiated


class _Changes(NamedTuple):
    """Holds what a loss did to its copies of the modules.

    Attributes:
        variables: The path of each variable, with the variable if it changed and otherwise `None`.
            Returning an unchanged table from the loss would copy the table.
        graphdef: The new structure if the loss added, removed or set an attribute, and otherwise `None`.
    """

    variables: list[tuple[tuple[Any, ...], Tree]]
    graphdef: nnx.GraphDef[Any] | None

    def write_to(self, nodes: list[Tree], old_state: nnx.State) -> None:
        """Makes the same changes to the caller's modules, whose variables are `old_state`."""
        changed = {path: x for path, x in self.variables if x is not None}
        if self.graphdef is None:
            nnx.update(nodes, nnx.from_flat_state(changed))
            return
        old = dict(nnx.to_flat_state(old_state))
        kept = {path: old[path] for path, x in self.variables if x is None}
        with nnx.merge_context(_TAG, False) as context:
            context.merge(self.graphdef, nnx.from_flat_state(kept | changed))


def _watch(nodes: list[Tree]) -> Callable[[], _Changes]:
    """Returns a function that reports how the loss's modules have changed since this call."""
    structure, state = nnx.split(nodes, graph=True)
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}

    def changes() -> _Changes:
        with nnx.split_context(_TAG) as context:
            graphdef, state = context.split(nodes)
        after = nnx.to_flat_state(state)
        variables = [(path, None if _is_same(before.get(path), x) else x) for path, x in after]
        return _Changes(
            variables, None if graphdef.with_no_outer_index() == structure else graphdef
        )

    return changes


def _gives_states(graph: object = None, graph_updates: object = None, **others: object) -> bool:
    """Checks nnx's options, and returns whether a module's gradient is an `nnx.State`.

    That is nnx's default. Otherwise the gradient is another module.
    """
    for name, value in others.items():
        if value or name not in ("holomorphic", "allow_int", "reduce_axes"):
            raise TypeError(f"{name}={value!r} is not supported. Leave it out, or use nnx.grad.")
    graph = nnx.set_graph_mode.current_value() if graph is None else graph
    updates = nnx.set_graph_updates.current_value() if graph_updates is None else graph_updates
    return bool(graph and updates)


def _is_node(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _nodes_in(tree: Tree) -> tuple[list[Tree], _Rebuild]:
    """Returns the modules and variables in `tree`, and a function that rebuilds `tree` with others."""
    structure: TreeDef
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_node)

    def rebuild(nodes: list[Tree]) -> Tree:
        new = iter(nodes)
        return structure.unflatten(next(new) if _is_node(x) else x for x in leaves)

    return list(filter(_is_node, leaves)), rebuild


def _selected(argument: Tree, kind: nnx.filterlib.Filter) -> Tree:
    """Returns `argument` with each module replaced by the state of its variables that match `kind`."""

    def select(x: Tree) -> Tree:
        return nnx.state(x, kind) if isinstance(x, nnx.Pytree) else x

    return jax.tree.map(select, argument, is_leaf=_is_node)


def _put(x: Tree, values: Tree) -> Tree:
    """Writes `values` into the module or variable `x` and returns `x`. For an array, returns `values`."""
    if not _is_node(x):
        return values
    nnx.update(x, nnx.state(values) if isinstance(values, nnx.Pytree) else values)
    return x


def _is_same(old: list[jax.Array] | None, new: Tree) -> bool:
    """Returns whether the variable `new` still holds the very array objects in `old`."""
    return old is not None and list(map(id, old)) == list(map(id, jax.tree.leaves(new)))
