"""Compiles a transformation for one parameter group of an `OptaxOptimizer`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
import torch
from torch import Tensor

from jaxsparse import SparseRows, is_sparse, reset_rows
from jaxsparse._interop import (
    Entries,
    entries_of,
    row_state,
    sparse_rows_of,
    states_with_pending_steps,
)

from .._convert import array, capacity, is_aligned, jax_dtype, padded, to_entries
from .._optimizer.base import Group
from .._tensors.checks import TRAINABLE, check_tensor, check_writable
from .._tensors.gradients import CooGrad, gradient_of, weights_of

Factory: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
PREFIX = "optax"  # The key of each state array is this prefix, followed by the array's path.


class _Static(NamedTuple):
    """Holds the parts of a group that are static under jit, so that a change compiles again.

    Attributes:
        structure: The tree structure of the hyperparameters.
        fixed: The position and value of each hyperparameter leaf that is not a float.
        param_names: The names of the group's parameters, or `None` if they have none.
    """

    structure: Any  # A PyTreeDef, whose stubs mypy cannot read.
    fixed: tuple[tuple[int, Any], ...]
    param_names: tuple[str, ...] | None


class Program:
    """Holds the jitted `init`, `update` and `reset_rows` of one group's transformation.

    Outside the jitted functions, the transformation's state is a flat dict of arrays keyed by path,
    which is the form that torch's `state_dict` can hold. Inside, the state's tree is rebuilt.

    Args:
        tx: A transformation, or a function of the hyperparameters that returns one.
        names: The keys of the group that are arguments of that function.

    Attributes:
        update: A jitted function of the result of `operands`, which donates the state. It returns
            `(updates, state)`, with an array, `Entries` or `None` as each parameter's update.
    """

    def __init__(self, tx: Factory, names: tuple[str, ...]) -> None:
        self._tx, self._names = tx, names
        self._capacities: dict[int, int] = {}
        self._warned = False
        self.update = jax.jit(self._update, static_argnums=0, donate_argnums=1)
        self._reset = jax.jit(self._reset_rows, static_argnums=0, donate_argnums=1)
        # With `keep_unused`, the state lands on the parameters' device even if `init` reads only
        # their shapes.
        self._start = jax.jit(self._init, static_argnums=0, keep_unused=True)

    def init(self, group: Group) -> dict[str, jax.Array]:
        """Returns the initial state for `group`, as arrays keyed by path."""
        static, hyper = self._hyperparameters(group)
        params = [array(weights_of(param), "A parameter") for param in group["params"]]
        return jax.block_until_ready(self._start(static, hyper, params))

    def shapes(self, group: Group) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes and dtypes of the result of `init`, without allocating any state."""
        static, hyper = self._hyperparameters(group)
        return self._start.eval_shape(static, hyper, _abstract_params(group))

    def row_arrays(self, group: Group, places: list[int]) -> dict[str, int]:
        """Finds the state arrays whose first axis runs along the rows of some of a group's parameters.

        Args:
            group: The parameter group.
            places: The positions of those parameters in the group.

        Returns:
            A dict from each such array's key to its parameter's position. A parameter whose state is
            not laid out by row, as under Shampoo, has no entry.
        """
        static, hyper = self._hyperparameters(group)
        tx, tree = self._build(static, hyper), _as_tree(static, _abstract_params(group))
        state = jax.eval_shape(tx.init, tree)
        keys = [PREFIX + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
        order = jax.tree.leaves(_as_tree(static, list(range(len(group["params"])))))
        try:
            arrays = row_state(tx, tree, state, [order.index(place) for place in places])
        except ValueError:
            each = [self.row_arrays(group, [place]) for place in places if len(places) > 1]
            return {key: place for found in each for key, place in found.items()}
        return {keys[array.place]: order[array.table] for array in arrays}

    def _init(self, static: _Static, hyper: dict[str, Any], params: list[jax.Array]) -> Any:
        state = self._build(static, hyper).init(_as_tree(static, params))
        if states_with_pending_steps(state):
            raise ValueError("Nothing here would call catch_up. Use jaxsparse_torch.ExactAdamW.")
        return _by_path(state)

    def reset_rows(
        self, group: Group, leaves: dict[str, jax.Array], param: Tensor, ids: Tensor
    ) -> dict[str, jax.Array]:
        """Gives some rows of one parameter fresh state.

        Args:
            group: The parameter group.
            leaves: The group's state, which is donated unless the call raises. An array with fewer
                rows than its table, because the table has grown, is first extended with fresh rows.
            param: The parameter.
            ids: The rows to reset.

        Returns:
            The new state.
        """
        shapes = {key: x.shape for key, x in self.shapes(group).items()}
        if short := [k for k, x in leaves.items() if _is_short(x.shape, shapes.get(k, ()))]:
            fresh = self.init(group)
            leaves = leaves | {k: fresh[k].at[: len(leaves[k])].set(leaves[k]) for k in short}
        static, hyper = self._hyperparameters(group)
        params = [array(weights_of(member), "A parameter") for member in group["params"]]
        rows = array(padded(ids.int(), capacity(len(ids)), -1))
        chosen = [rows if member is param else None for member in group["params"]]
        return jax.block_until_ready(self._reset(static, leaves, hyper, chosen, params))

    def _reset_rows(
        self,
        static: _Static,
        leaves: dict[str, jax.Array],
        hyper: dict[str, Any],
        rows: list[jax.Array | None],
        params: list[jax.Array],
    ) -> dict[str, jax.Array]:
        tx, tree = self._build(static, hyper), _as_tree(static, params)
        state = _from_paths(jax.eval_shape(tx.init, tree), leaves)
        return _by_path(reset_rows(tx, tree, state, _as_tree(static, rows))[1])

    def operands(self, group: Group, leaves: dict[str, Any]) -> tuple[Any, ...]:
        """Gathers the arguments of `update`, and checks that the updates can then be written.

        The checks come here because `update` donates the state, after which it is too late to fail.

        Args:
            group: The parameter group.
            leaves: The group's state.

        Returns:
            The positional arguments of `update`.
        """
        static, hyper = self._hyperparameters(group)
        params = group["params"]
        weights = [weights_of(param) for param in params]
        arrays = [array(tensor, "A parameter") for tensor in weights]
        for param, tensor in zip(params, weights, strict=True):
            if param.grad is not None:
                check_tensor(tensor, "A parameter", TRAINABLE)
                check_writable(tensor, "A parameter")
        grads = [
            self._gradient(place, params[place]) if first else None
            for place, first in enumerate(firsts(params))
        ]
        for tensor, grad in zip(weights, grads, strict=True):
            odd = not (tensor.is_contiguous() and is_aligned(tensor))
            if odd and isinstance(grad, Entries) and not self._warned:
                self._warned = True
                warnings.warn(
                    f"A {tuple(tensor.shape)} table is strided or unaligned, so OptaxOptimizer copies it "
                    "at every step. Set p.data = p.data.clone(memory_format=torch.contiguous_format), "
                    "or use one of the named optimizers.",
                    stacklevel=2,
                )
        return static, leaves, hyper, grads, arrays

    def _gradient(self, place: int, param: Tensor) -> jax.Array | Entries | None:
        """Converts the gradient of the group's parameter at `place`. A table's becomes padded entries."""
        if param.grad is None:
            return None
        grad, shape = gradient_of(param), weights_of(param).shape
        if not isinstance(grad, CooGrad):
            return array(grad, "A gradient")
        if param.layout != torch.strided:
            return array(grad.values)
        # A table's padded size never shrinks. Otherwise a group with several tables would compile
        # once for every combination of their sizes.
        size = self._capacities[place] = max(
            capacity(len(grad.values)), self._capacities.get(place, 0)
        )
        return to_entries(grad, shape, size)

    def _hyperparameters(self, group: Group) -> tuple[_Static, dict[str, float]]:
        """Splits a group's settings into the static part, and the traced floats by leaf position."""

        def is_float(x: Any) -> bool:
            return isinstance(x, float | Tensor)

        values = {name: group[name] for name in self._names}
        leaves, structure = jax.tree.flatten(values)
        fixed = tuple((i, x) for i, x in enumerate(leaves) if not is_float(x))
        names = group.get("param_names")
        static = _Static(structure, fixed, None if names is None else tuple(names))
        return static, {str(i): float(x) for i, x in enumerate(leaves) if is_float(x)}

    def _build(self, static: _Static, hyper: dict[str, Any]) -> Any:
        """Returns the transformation for the two parts that `_hyperparameters` gave."""
        if hasattr(self._tx, "update"):
            return self._tx
        structure, fixed, _ = static
        leaves = {**{int(i): x for i, x in hyper.items()}, **dict(fixed)}
        return self._tx(**structure.unflatten([leaves[i] for i in range(len(leaves))]))

    def _update(
        self,
        static: _Static,
        leaves: dict[str, Any],
        hyper: dict[str, Any],
        grads: list[Any],
        params: list[Any],
    ) -> tuple[list[Any], dict[str, jax.Array]]:
        tx, tree = self._build(static, hyper), _as_tree(static, params)
        grads = [
            sparse_rows_of(grad, param.shape) if isinstance(grad, Entries) else grad
            for grad, param in zip(grads, params, strict=True)
        ]
        state = _from_paths(jax.eval_shape(tx.init, tree), leaves)
        updates, state = tx.update(_as_tree(static, grads), state, tree)
        names = static.param_names
        listed = updates if names is None else [updates[name] for name in names]
        for update, param in zip(listed, params, strict=True):
            if update is not None and not _fits(update, param):
                raise ValueError(
                    f"tx gave an update of shape {update.shape} for a parameter of shape "
                    f"{param.shape}. It must return updates like its gradients."
                )
        return [entries_of(u) if is_sparse(u) else u for u in listed], _by_path(state)


def _abstract_params(group: Group) -> list[jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of each of a group's parameters."""
    return [
        jax.ShapeDtypeStruct(tuple(tensor.shape), jax_dtype(tensor.dtype))
        for tensor in map(weights_of, group["params"])
    ]


def _is_short(shape: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    """Returns whether `shape` differs from `needed` only by having fewer rows."""
    return len(shape) == len(needed) and shape[1:] == needed[1:] and shape < needed


def _fits(update: jax.Array | SparseRows, param: jax.Array) -> bool:
    """Returns whether `update` can be added to `param` without changing the parameter's shape."""
    if is_sparse(update):
        return update.shape == param.shape
    return jax.numpy.broadcast_shapes(update.shape, param.shape) == param.shape


def _as_tree(static: _Static, leaves: list[Any]) -> Any:
    """Returns one item for each parameter as the transformation sees them: a list, or a dict by name."""
    names = static.param_names
    if names is not None and len(set(names)) < len(names):
        raise ValueError("Two parameters of a group have the same name. Give each its own.")
    return leaves if names is None else dict(zip(names, leaves, strict=True))


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _by_path(state: Any) -> dict[str, jax.Array]:
    """Flattens a state to arrays keyed by path. Random keys become raw data, which torch can hold."""
    leaves = ((path, jax.numpy.asarray(leaf)) for path, leaf in jax.tree.leaves_with_path(state))
    return {
        PREFIX + jax.tree_util.keystr(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in leaves
    }


def _from_paths(template: Any, leaves: dict[str, Any]) -> Any:
    """Rebuilds a state with the structure of `template` from the result of `_by_path`."""

    def find(path: Any, expected: Any) -> Any:
        key = PREFIX + jax.tree_util.keystr(path)
        if key not in leaves:
            raise ValueError(
                f"The optimizer's state lacks {key!r}. Load a state_dict only into an optimizer with "
                "the same transformation and the same parameter names."
            )
        return jax.random.wrap_key_data(leaves[key]) if _is_key(expected) else leaves[key]

    return jax.tree.map_with_path(find, template)


def firsts(params: list[Tensor]) -> list[bool]:
    """Returns for each place in `params` whether it is the first at which that parameter is listed.

    A repeated parameter is stepped only once. Its later places stay in the list, because saved
    state refers to parameters by position.
    """
    places: dict[int, int] = {}
    return [places.setdefault(id(param), place) == place for place, param in enumerate(params)]
