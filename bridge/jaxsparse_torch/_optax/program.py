"""A transformation, compiled for one group of an OptaxOptimizer's parameters."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax
import torch
from torch import Tensor

from jaxsparse import SparseRows, is_sparse, reset_rows
from jaxsparse._interop import Entries, entries_of, sparse_rows_of, states_with_pending_steps

from .._convert import array, capacity, is_aligned, jax_dtype, padded, to_entries
from .._optimizer.base import Group
from .._tensors.checks import TRAINABLE, check_tensor, check_writable
from .._tensors.gradients import CooGrad, gradient_of, weights_of

Factory: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
PREFIX = "optax"  # Starts the keys of the transformation's state, which go on with a leaf's path.


class Program:
    """One group's compiled transformation. Its state crosses as a dict of arrays, keyed by path."""

    def __init__(self, tx: Factory, names: tuple[str, ...]) -> None:
        self._tx, self._names = tx, names
        self._capacities: dict[int, int] = {}
        self._warned = False
        self.update = jax.jit(self._update, static_argnums=0, donate_argnums=1)
        self._reset = jax.jit(self._reset_rows, static_argnums=0, donate_argnums=1)
        # Kept operands tie the state to their device, whether or not it is computed from them.
        self._start = jax.jit(self._init, static_argnums=0, keep_unused=True)

    def init(self, group: Group) -> dict[str, jax.Array]:
        static, hyper = self._hyperparameters(group)
        params = [array(weights_of(param), "A parameter") for param in group["params"]]
        return jax.block_until_ready(self._start(static, hyper, params))

    def shapes(self, group: Group) -> dict[str, jax.ShapeDtypeStruct]:
        """Those of `init`, found without making any state."""
        static, hyper = self._hyperparameters(group)
        params = [
            jax.ShapeDtypeStruct(tuple(own.shape), jax_dtype(own.dtype))
            for own in map(weights_of, group["params"])
        ]
        return self._start.eval_shape(static, hyper, params)

    def _init(self, static: Any, hyper: dict[str, Any], params: list[jax.Array]) -> Any:
        state = self._build(static, hyper).init(_as_tree(static, params))
        if states_with_pending_steps(state):
            raise ValueError("Nothing here would call catch_up. Use jaxsparse_torch.ExactAdamW.")
        return _by_path(state)

    def reset_rows(
        self, group: Group, leaves: dict[str, jax.Array], param: Tensor, ids: Tensor
    ) -> dict[str, jax.Array]:
        """Donates `leaves`, unless it raises."""
        shapes = {key: x.shape for key, x in self.shapes(group).items()}
        if short := [k for k, x in leaves.items() if _is_short(x.shape, shapes.get(k, ()))]:
            fresh = self.init(group)
            leaves = leaves | {k: fresh[k].at[: len(leaves[k])].set(leaves[k]) for k in short}
        static, hyper = self._hyperparameters(group)
        params = [array(weights_of(own), "A parameter") for own in group["params"]]
        rows = array(padded(ids.int(), capacity(len(ids)), -1))
        chosen = [rows if own is param else None for own in group["params"]]
        return jax.block_until_ready(self._reset(static, leaves, hyper, chosen, params))

    def _reset_rows(
        self,
        static: Any,
        leaves: dict[str, jax.Array],
        hyper: dict[str, Any],
        rows: list[jax.Array | None],
        params: list[jax.Array],
    ) -> dict[str, jax.Array]:
        tx, tree = self._build(static, hyper), _as_tree(static, params)
        state = _from_paths(jax.eval_shape(tx.init, tree), leaves)
        return _by_path(reset_rows(tx, tree, state, _as_tree(static, rows))[1])

    def operands(self, group: Group, leaves: dict[str, Any]) -> tuple[Any, ...]:
        """Raises now on whatever would stop the update from being written."""
        static, hyper = self._hyperparameters(group)
        params = group["params"]
        weights = [weights_of(param) for param in params]
        arrays = [array(own, "A parameter") for own in weights]
        for param, own in zip(params, weights, strict=True):
            if param.grad is not None:
                check_tensor(own, "A parameter", TRAINABLE)
                check_writable(own, "A parameter")
        grads = [
            self._gradient(place, params[place]) if first else None
            for place, first in enumerate(firsts(params))
        ]
        for own, grad in zip(weights, grads, strict=True):
            odd = not (own.is_contiguous() and is_aligned(own))
            if odd and isinstance(grad, Entries) and not self._warned:
                self._warned = True
                warnings.warn(
                    f"A {tuple(own.shape)} table is strided or unaligned, so OptaxOptimizer copies it "
                    "at every step. Set p.data = p.data.clone(memory_format=torch.contiguous_format), "
                    "or use one of the named optimizers.",
                    stacklevel=2,
                )
        return static, leaves, hyper, grads, arrays

    def _gradient(self, place: int, param: Tensor) -> jax.Array | Entries | None:
        if param.grad is None:
            return None
        grad, shape = gradient_of(param), weights_of(param).shape
        if not isinstance(grad, CooGrad):
            return array(grad, "A gradient")
        if param.layout != torch.strided:
            return array(grad.values)
        # Sizes only grow, or several tables would compile every combination of them.
        size = self._capacities[place] = max(
            capacity(len(grad.values)), self._capacities.get(place, 0)
        )
        return to_entries(grad, shape, size)

    def _hyperparameters(self, group: Group) -> tuple[Any, dict[str, Any]]:
        """What is static, and the floats, which are traced."""

        def is_float(x: Any) -> bool:
            return isinstance(x, float | Tensor)

        values = {name: group[name] for name in self._names}
        leaves, structure = jax.tree.flatten(values)
        fixed = tuple((i, x) for i, x in enumerate(leaves) if not is_float(x))
        names = group.get("param_names")
        static = structure, fixed, None if names is None else tuple(names)
        return static, {str(i): float(x) for i, x in enumerate(leaves) if is_float(x)}

    def _build(self, static: Any, hyper: dict[str, Any]) -> Any:
        if hasattr(self._tx, "update"):
            return self._tx
        structure, fixed, _ = static
        leaves = {**{int(i): x for i, x in hyper.items()}, **dict(fixed)}
        return self._tx(**structure.unflatten([leaves[i] for i in range(len(leaves))]))

    def _update(
        self,
        static: Any,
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
        listed = updates if static[2] is None else [updates[name] for name in static[2]]
        for update, param in zip(listed, params, strict=True):
            if update is not None and not _fits(update, param):
                raise ValueError(
                    f"tx gave an update of shape {update.shape} for a parameter of shape "
                    f"{param.shape}. It must return updates like its gradients."
                )
        return [entries_of(u) if is_sparse(u) else u for u in listed], _by_path(state)


def _is_short(shape: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    return len(shape) == len(needed) and shape[1:] == needed[1:] and shape < needed


def _fits(update: jax.Array | SparseRows, param: jax.Array) -> bool:
    if is_sparse(update):
        return update.shape == param.shape
    return jax.numpy.broadcast_shapes(update.shape, param.shape) == param.shape


def _as_tree(static: Any, leaves: list[Any]) -> Any:
    names = static[2]
    if names is not None and len(set(names)) < len(names):
        raise ValueError("Two parameters of a group have the same name. Give each its own.")
    return leaves if names is None else dict(zip(names, leaves, strict=True))


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _by_path(state: Any) -> dict[str, jax.Array]:
    leaves = ((path, jax.numpy.asarray(leaf)) for path, leaf in jax.tree.leaves_with_path(state))
    return {
        PREFIX + jax.tree_util.keystr(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in leaves
    }


def _from_paths(template: Any, leaves: dict[str, Any]) -> Any:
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
    """False where a parameter is listed again. It keeps that place, which saved state counts."""
    places: dict[int, int] = {}
    return [places.setdefault(id(param), place) == place for place, param in enumerate(params)]
