"""Any jaxsparse transformation as a torch optimizer."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from jaxsparse import SparseRows, is_sparse
from jaxsparse._interop import Entries, ExactAdamWState, Step, entries_of, sparse_rows_of

from . import _runtime, _stepping
from ._accumulation import guard
from ._base import Group, Optimizer, State, options, seed_for
from ._checks import TRAINABLE, check_tensor, check_writable
from ._convert import array, capacity, from_entries, is_aligned, jax_dtype, to_entries, to_torch
from ._gradients import CooGrad, arithmetic_dtype, gradient_of, weights_of
from ._stepping import TensorJob

Factory: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
_PREFIX = (
    "optax"  # Starts the keys of the transformation's state, which go on with each leaf's path.
)


class OptaxOptimizer(Optimizer):
    """Runs a jaxsparse transformation on torch parameters, once for each group.

    The transformation sees a list of the group's parameters, or a dict if they are named. Its state
    lives in JAX, and `state_dict` holds a copy.

    Args:
        params: Parameters, named parameters, or groups of either.
        tx: A transformation that takes `SparseRows`, or a function of the hyperparameters that gives
            one. Wrap stock optax in `jaxsparse.lift` or `jaxsparse.chain`.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.
        **hyperparameters: The arguments of `tx`, which live in `param_groups`, for schedulers. Floats
            are traced; a new value of any other kind compiles again.

    >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.OptaxOptimizer(
    ...     table.parameters(), lambda lr: jaxsparse.lift(optax.lion(lr)), lr=0.5
    ... )
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([ 0.0000, -0.5000])
    """

    def __init__(
        self,
        params: ParamsT,
        tx: Factory,
        *,
        stochastic_rounding: bool = False,
        **hyperparameters: Any,
    ) -> None:
        if hasattr(tx, "update") and hyperparameters:
            raise TypeError(
                f"tx is already built, so it would ignore {', '.join(hyperparameters)}. Pass a "
                "function, as in OptaxOptimizer(params, lambda lr: jaxsparse.adam(lr), lr=1e-3)."
            )
        if not hasattr(tx, "update") and not callable(tx):
            raise TypeError(f"tx is a {type(tx).__name__}. Pass one such as jaxsparse.adam(1e-3).")
        self._tx, self._names = tx, tuple(hyperparameters)
        self._programs: dict[int, _Program] = {}
        super().__init__(params, options(stochastic_rounding, **hyperparameters))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tx": self._tx, "_names": self._names, "_programs": {}}

    def _check_group(self, group: Group) -> None:
        unused = sorted({"lr", "weight_decay"} & (group.keys() - {*self._names}))
        if unused:
            raise ValueError(
                f"A group sets {unused[0]}, which tx would ignore. Make tx a function of it, and "
                f"give OptaxOptimizer a default: {unused[0]}=..."
            )

    def add_param_group(self, param_group: Group) -> None:
        """Also makes the group's state, unless a lazy module has yet to shape its parameters."""
        super().add_param_group(param_group)
        params = param_group["params"]
        if any(map(is_lazy, params)):
            return
        try:
            with _runtime.precision_for(params):
                leaves = self._program(len(self.param_groups) - 1).init(param_group)
        except Exception:
            self.param_groups.pop()
            raise
        self._start(params, leaves)

    def _start(self, params: list[Tensor], leaves: dict[str, jax.Array]) -> None:
        """The transformation's state is kept with the group's first trainable parameter."""
        for param in params:
            self.state[param]["step"] = 0
        if params:
            self.state[next((p for p in params if p.requires_grad), params[0])].update(leaves)

    def _check_saved(self, group: Group, saved: Group, states: list[State]) -> None:
        params = group["params"]
        if not any(states) or any(map(is_lazy, params)):
            return
        with _runtime.precision_for(params):
            needed = _Program(self._tx, self._names).keys({**group, **saved, "params": params})
        found = {key for state in states for key in state if key != "step"}
        if missing := sorted(needed - found):
            raise self._refusal(
                f"it lacks {missing}, which this transformation and these parameter names need"
            )
        if found and not needed:
            raise self._refusal(f"it has {sorted(found)}, but this transformation keeps no state")

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with a copy of each of the transformation's arrays as a tensor."""

        def export(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = {
                number: {
                    k: to_torch(v).clone() if isinstance(v, jax.Array) else v
                    for k, v in own.items()
                }
                for number, own in saved["state"].items()
            }

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def _loaded(self, param: Tensor, key: str, tensor: Tensor) -> Any:
        if not key.startswith(_PREFIX):
            return tensor
        with jax.enable_x64():
            return array(tensor.to(param.device)).copy().block_until_ready()

    def _program(self, number: int) -> "_Program":
        if number not in self._programs:
            self._programs[number] = _Program(self._tx, self._names)
        return self._programs[number]

    def _step(self) -> None:
        calls: list[tuple[Group, _Program, tuple[Any, ...], dict[str, State] | None]] = []
        for number, group in enumerate(self.param_groups):
            params, program = group["params"], self._program(number)
            for param in params:
                guard(param)  # It may have been replaced or swapped since the last step.
            if all(param.grad is None for param in params):
                continue
            states = [self.state.get(param, {}) for param in params]
            homes = {k: own for own in states for k in own if k.startswith(_PREFIX)}
            started = any(states)
            with _runtime.precision_for(params):
                leaves = {k: own[k] for k, own in homes.items()} if started else program.init(group)
                operands = program.operands(group, leaves)
                if calls:  # It must not fail once an earlier group has given up its state.
                    program.update.eval_shape(*operands)
            calls.append((group, program, operands, homes if started else None))

        numbers = {id(param): number for number, _, param in self._numbered()}
        for group, program, operands, places in calls:
            params = group["params"]
            with _runtime.precision_for(params):
                updates, leaves = jax.block_until_ready(program.update(*operands))
            if places is None:
                self._start(params, leaves)
            else:
                holder = next(iter(places.values()), self.state[params[0]])
                for key, leaf in leaves.items():
                    places.get(key, holder)[key] = leaf
            jobs = []
            for param, update, first in zip(params, updates, _firsts(params), strict=True):
                if update is not None and first:
                    count = self.state[param]["step"] = self.state[param].get("step", 0) + 1
                    jobs += _apply(param, update, seed_for(group, count, numbers[id(param)]))
            _stepping.run(jobs)
            _runtime.finish(params[0].device)


def _firsts(params: list[Tensor]) -> list[bool]:
    """False where a parameter is listed again. It keeps that place, which saved state counts."""
    places: dict[int, int] = {}
    return [places.setdefault(id(param), place) == place for place, param in enumerate(params)]


def _apply(param: Tensor, update: jax.Array | Entries, seed: Any) -> list[TensorJob]:
    """Adds a dense update, or returns the job that adds a sparse one."""
    weights = weights_of(param)
    torch.autograd.graph.increment_version(param)
    if isinstance(update, Entries):
        return [_stepping.make_job(Step(), from_entries(update, weights.shape), weights, (), seed)]
    dtype = arithmetic_dtype(weights.dtype)
    _stepping.assign(weights, weights.to(dtype) + to_torch(update).to(dtype), seed)
    return []


class _Program:
    """One group's compiled transformation. Its state crosses as a dict of arrays, keyed by path."""

    def __init__(self, tx: Factory, names: tuple[str, ...]) -> None:
        self._tx, self._names = tx, names
        self._capacities: dict[int, int] = {}
        self._warned = False
        self.update = jax.jit(self._update, static_argnums=0, donate_argnums=1)

    def init(self, group: Group) -> dict[str, jax.Array]:
        static, hyper = self._hyperparameters(group)
        params = [array(weights_of(param), "A parameter") for param in group["params"]]
        # Kept operands tie the state to their device, whether or not it is computed from them.
        program = jax.jit(functools.partial(self._init, static), keep_unused=True)
        return jax.block_until_ready(program(hyper, params))

    def keys(self, group: Group) -> set[str]:
        """Those of `init`, found without making any state."""
        static, hyper = self._hyperparameters(group)
        params = [
            jax.ShapeDtypeStruct(tuple(own.shape), jax_dtype(own.dtype))
            for own in map(weights_of, group["params"])
        ]
        return set(jax.eval_shape(functools.partial(self._init, static), hyper, params))

    def _init(self, static: Any, hyper: dict[str, Any], params: list[jax.Array]) -> Any:
        state = self._build(static, hyper).init(_as_tree(static, params))
        nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, ExactAdamWState))
        if any(isinstance(node, ExactAdamWState) for node in nodes):
            raise ValueError("Nothing here would call catch_up. Use jaxsparse_torch.ExactAdamW.")
        return _by_path(state)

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
            for place, first in enumerate(_firsts(params))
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
        _PREFIX + jax.tree_util.keystr(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in leaves
    }


def _from_paths(template: Any, leaves: dict[str, Any]) -> Any:
    def find(path: Any, expected: Any) -> Any:
        key = _PREFIX + jax.tree_util.keystr(path)
        if key not in leaves:
            raise ValueError(
                f"The optimizer's state lacks {key!r}. Load a state_dict only into an optimizer with "
                "the same transformation and the same parameter names."
            )
        return jax.random.wrap_key_data(leaves[key]) if _is_key(expected) else leaves[key]

    return jax.tree.map_with_path(find, template)
