"""Makes Keras 3's `fit` take sparse steps, on its JAX back end.

`compile` replaces the model's `train_step` with one that uses `jaxsparse.value_and_grad`, and wraps
an optax transformation as the model's optimizer.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import optax
from jax import Array

from ._autodiff import rows_read, value_and_grad
from ._autodiff.sparsity.values import LARGE
from ._optim import apply_gradients, catch_up
from ._optim.core.pending import states_with_pending_steps
from ._optim.lift import lift_if_needed
from ._rows import is_sparse
from ._types import Mask, State, Tree, TreeDef

__all__ = ["compile"]

# What Keras passes to `train_step`: the trainable, non-trainable, optimizer and metric variables.
_State = tuple[list[Array], list[Array], list[Array], list[Array]]
# What Keras passes to `save_own_variables` and `load_own_variables`: a private, dict-like class.
_Store = Any

_NAME = "jaxsparse"  # The optimizer's name, which Keras writes to saved files.
_PATIENCE = 20  # After this many steps in a row that each caught up every row, the user is warned.


def compile(
    model: keras.Model,
    tx: optax.GradientTransformation,
    *,
    sparse: Mask = None,
    key: Array | None = None,
    **kwargs: Any,
) -> None:
    """Compiles a model like `model.compile`, so that `fit` takes sparse steps in place with `tx`.

    Metrics, callbacks, `evaluate` and constraints work as usual, and `save_weights` and
    `load_weights` include the optimizer's state. A callback that sets the learning rate raises an
    error, so give `tx` a schedule instead. Under `exact_adamw`, rows catch up by themselves before
    anything reads them.

    Args:
        model: The model, which is changed in place. Its class must not override `train_step`.
        tx: The optimizer, as an optax transformation. It receives the parameters as a list, in the
            order of `model.trainable_variables`. A stock optax transformation is wrapped in
            `jaxsparse.lift` automatically.
        sparse: Chooses the form of the gradients. `True` makes the table of every `Embedding` layer
            sparse, also after `enable_lora`, and leaves the other weights to the automatic choice.
            Anything else is passed on to `jaxsparse.value_and_grad`, such as a list with `True`,
            `False` or `None` for each trainable variable.
        key: A random key. With one, float16 and bfloat16 weights are rounded stochastically, with new
            random bits at every step.
        **kwargs: The other arguments of `model.compile`, such as `loss` and `metrics`.

    >>> model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 1, "zeros")])
    >>> jaxsparse.keras.compile(model, jaxsparse.sgd(0.5), loss="mse")
    >>> _ = model.fit(jnp.array([2]), jnp.ones((1, 1)), verbose=0)
    >>> model.get_weights()[0][:4, 0].tolist()
    [0.0, 0.0, 1.0, 0.0]
    """
    _check(model, tx, key, kwargs)
    model.compile(optimizer=_Optimizer(lift_if_needed(tx), key), **kwargs)
    model.train_step = functools.partial(_train_step, model, sparse)
    model.state_sync = functools.partial(_state_sync, model)
    if model.built:  # `load_weights` skips the state of an optimizer that is not built.
        model.optimizer.build(model.trainable_variables)


def _check(model: keras.Model, tx: object, key: object, kwargs: dict[str, Any]) -> None:
    """Raises if the back end, the model or the arguments rule out a sparse `fit`."""
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            f"jaxsparse needs Keras's JAX back end, but Keras is using {keras.backend.backend()}. "
            "Set KERAS_BACKEND=jax before importing Keras."
        )
    if not (hasattr(tx, "init") and hasattr(tx, "update")) or "optimizer" in kwargs:
        raise TypeError(
            "The optimizer must be an optax transformation, given once: "
            "compile(model, jaxsparse.adam(1e-3), loss=...)."
        )
    if key is not None and not isinstance(key, Array):
        raise TypeError(f"key is {key!r}, not a random key. Pass one such as jax.random.key(0).")
    if type(model).train_step is not keras.Model.train_step:
        raise TypeError(
            f"{type(model).__name__} has a train_step of its own, which jaxsparse.keras.compile "
            "would replace. Call jaxsparse.value_and_grad in that train_step, or move its extra "
            "logic into compute_loss."
        )
    if model.dtype_policy.name == "mixed_float16" and kwargs.get("auto_scale_loss", True):
        raise ValueError(
            "The model's dtype policy is mixed_float16, whose loss scaling cannot read sparse "
            "gradients. Use mixed_bfloat16, or pass auto_scale_loss=False."
        )


@keras.saving.register_keras_serializable("jaxsparse", "Optimizer")
class _Optimizer(keras.optimizers.Optimizer):
    """Holds an optax state in Keras variables, so that `fit` and `save_weights` find it."""

    def __init__(self, tx: optax.GradientTransformation, key: Array | None) -> None:
        super().__init__(learning_rate=lambda: math.inf, name=_NAME)
        # Keras's attribute tracking would rebuild the NamedTuple `tx` and lose its type.
        self._transformation = lambda: tx
        self._key = key
        self._saved_names = ["iteration"]  # The name of each variable in a saved file.
        self._loaded_by_position = False
        self._last_catch_up = self._catch_ups_in_a_row = 0
        self.leaves_steps_pending = False
        # Keras's optimizers load whatever an optimizer has saved, by position, if only the number of
        # arrays is theirs. So this one saves nothing itself, and a child saves the state, by name.
        self.optax_state = keras.layers.Layer(name="optax_state")
        self.optax_state.save_own_variables = self._save_by_name
        self.optax_state.load_own_variables = self._load_by_name

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Initializes the optax state, and adds a Keras variable for each of its leaves."""
        if self.built:
            return
        if any(variable.overwrite_with_gradient for variable in variables):
            raise ValueError("float8 training is not supported. Use one of Keras's own optimizers.")
        params = [variable.value for variable in variables]
        state = self._transformation().init(params)
        super().build(variables)
        self.leaves_steps_pending = bool(states_with_pending_steps(state))
        self._structure: TreeDef
        pairs, self._structure = jax.tree.flatten_with_path(state)
        addresses = set(map(_address, params))
        for number, (path, leaf) in enumerate(pairs):
            # `fit` donates every variable, so each needs a buffer of its own. `init` may return a
            # parameter, one array twice, or a scalar that the user holds, such as an injected rate.
            leaf = jnp.asarray(leaf)
            if not leaf.ndim or _address(leaf) in addresses:
                leaf = jnp.copy(leaf)
            addresses.add(_address(leaf))
            self.add_variable(
                leaf.shape,
                lambda *_, leaf=leaf, **__: leaf,
                leaf.dtype.name,
                name=f"state_{number}",
            )
            self._saved_names.append(_saved_name(number, path))

    def stateless_apply(
        self, optimizer_variables: list[Array], grads: Tree, trainable_variables: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Takes one step, and returns the new parameters and the optimizer's new variables."""
        iterations, *leaves = optimizer_variables
        key = None if self._key is None else jax.random.fold_in(self._key, iterations)
        state = self._structure.unflatten(leaves)
        params, state = apply_gradients(
            self._transformation(), grads, state, trainable_variables, key=key
        )
        if len(new := jax.tree.leaves(state)) != len(leaves):
            raise ValueError(
                f"The optimizer's state went from {len(leaves)} arrays to {len(new)} in a step, but "
                "Keras needs a fixed set of variables. Leave out the transformation that adds to its "
                "state, such as optax.monitor."
            )
        return params, [iterations + 1, *new]

    def stateless_catch_up(
        self, optimizer_variables: list[Array], params: list[Array], rows: Tree = None
    ) -> tuple[list[Array], list[Array]]:
        """Runs `jaxsparse.catch_up`, and returns the new parameters and the optimizer's new variables."""
        iterations, *leaves = optimizer_variables
        state: State = self._structure.unflatten(leaves)
        params, state = catch_up(params, state, rows)
        return params, [iterations, *jax.tree.leaves(state)]

    def catch_up_variables(self, weights: Sequence[keras.Variable], in_place: bool) -> None:
        """Applies every pending step to the model's `weights`, donating their arrays if `in_place`."""
        values = [[variable.value for variable in group] for group in (self.variables, weights)]
        if any(x.is_deleted() for x in jax.tree.leaves(values)):
            return  # A step was interrupted after its arguments were donated. Let that error show.
        run = self._catch_up_in_place if in_place else self.stateless_catch_up
        params, state = run(*values)
        for variable, value in zip([*weights, *self.variables], [*params, *state], strict=True):
            variable.assign(value)
        steps, self._last_catch_up = int(state[0]) - self._last_catch_up, int(state[0])
        self._catch_ups_in_a_row = self._catch_ups_in_a_row + 1 if steps == 1 else 0
        if self._catch_ups_in_a_row == _PATIENCE and any(x.size >= LARGE for x in params):
            warnings.warn(
                "exact_adamw is catching up every row after every step, so a step costs as much as a "
                "dense one. That happens under train_on_batch, in epochs of one batch, and when a "
                "callback reads self.model after each batch. Use fit, and read the model less often, "
                "or use the lazy jaxsparse.adamw.",
                stacklevel=2,
            )

    @functools.cached_property
    def _catch_up_in_place(self) -> Callable[..., tuple[list[Array], list[Array]]]:
        return jax.jit(self.stateless_catch_up, donate_argnums=(0, 1))

    def save_own_variables(self, store: _Store) -> None:
        """Saves nothing, since `optax_state` saves the variables."""

    def load_own_variables(self, store: _Store) -> None:
        """Loads the state that release 0.2.0 saved here by position, and ignores another optimizer's."""
        # The store has no public way to read the name that Keras saved beside the arrays.
        saved_by = getattr(getattr(store, "_h5_entry_group", None), "attrs", {}).get("name")
        positions = list(map(str, range(len(self.variables))))
        self._loaded_by_position = saved_by == _NAME and self._load(store, positions)

    def _save_by_name(self, store: _Store) -> None:
        for name, variable in zip(self._saved_names, self.variables, strict=True):
            store[name] = variable.numpy()

    def _load_by_name(self, store: _Store) -> None:
        if not (self._loaded_by_position or self._load(store, self._saved_names)):
            warnings.warn(
                "Skipping the optimizer's state, because the file holds none that fits this "
                "optimizer. The weights are loaded, and the optimizer keeps its present state. To "
                "resume a run, build the model and compile it with that run's optimizer, then load.",
                stacklevel=2,
            )

    def _load(self, store: _Store, names: Sequence[str]) -> bool:
        """Assigns the arrays called `names` to the variables if all of them fit, and says if they did."""
        if set(store.keys()) != set(names):
            return False
        pairs = [
            (variable, store[name]) for variable, name in zip(self.variables, names, strict=True)
        ]
        if any(variable.shape != saved.shape for variable, saved in pairs):
            return False
        for variable, saved in pairs:
            variable.assign(saved)
        return True

    def apply(self, *_: object, **__: object) -> None:
        raise TypeError(
            "The optimizer from jaxsparse.keras.compile works only inside model.fit. In a custom "
            "training loop, use jaxsparse.apply_gradients."
        )

    @property
    def learning_rate(self) -> float:
        """Returns infinity, because an optax transformation does not reveal its learning rate.

        ReduceLROnPlateau only lowers a rate that exceeds its minimum. With NaN it would silently do
        nothing. With infinity it calls the setter, whose error says what to do.
        """
        return math.inf

    @learning_rate.setter
    def learning_rate(self, _: object) -> None:
        raise TypeError(
            "The learning rate belongs to the optax transformation, so a callback cannot set it. "
            "Pass a schedule, as in jaxsparse.adam(optax.cosine_decay_schedule(1e-3, steps))."
        )

    def get_config(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, *_: object, **__: object) -> "_Optimizer":
        raise TypeError(
            "An optax transformation is not saved with a model. Load the model with compile=False, "
            "and call jaxsparse.keras.compile. To keep the optimizer's state, use save_weights and "
            "load_weights."
        )


def _address(x: Array) -> int:
    """Returns the address of an array's first buffer, which all aliases of the array share."""
    return x.addressable_data(0).unsafe_buffer_pointer()


def _saved_name(number: int, path: jax.tree_util.KeyPath) -> str:
    """Names a state array for a saved file, as in "2_mu".

    The fields and keys in its path tell one optimizer's state from another's of the same shapes.
    Positions in tuples are left out, so that a state still loads after clipping is added to its chain.
    """
    keys = tuple(x for x in path if not isinstance(x, jax.tree_util.SequenceKey))
    return f"{number}_{jax.tree_util.keystr(keys, simple=True, separator='_')}".replace("/", "_")


def _state_sync(model: keras.Model) -> None:
    """Copies the arrays of the last step to the model's variables, and applies their pending steps.

    While it trains, Keras keeps those arrays outside the variables. It calls `state_sync` before anything
    else can read the model: after each epoch, after `train_on_batch`, and when a callback reads
    `self.model`. So the variables never have pending steps, whatever reads, saves or sets them.
    """
    # `evaluate` and `predict` sync too, but hold no arrays of the optimizer, and leave nothing pending.
    held = getattr(model, "_jax_state", None) or {}
    has_stepped = "optimizer_variables" in held and not model._jax_state_synced
    type(model).state_sync(model)
    if has_stepped and getattr(model.optimizer, "leaves_steps_pending", False):
        model.optimizer.catch_up_variables(model.trainable_variables, bool(model.jit_compile))


def _embedding_tables(model: keras.Model) -> Mask:
    """Expands `sparse=True` to `True` for each table of an `Embedding`, and `None` for other weights.

    In a model without such a table, `True` applies to every weight, as it does in `grad`.
    """
    tables = {
        id(variable)
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.Embedding)
        for variable in layer.trainable_variables
        if variable.name in ("embeddings", "lora_embeddings_a")
    }
    if not tables:
        return True
    return [True if id(variable) in tables else None for variable in model.trainable_variables]


def _train_step(
    model: keras.Model, sparse: Mask, state: _State, data: Tree
) -> tuple[dict[str, Array], _State]:
    """Takes one sparse step on a batch, and returns the logs and the new state as Keras expects."""
    if not isinstance(model.optimizer, _Optimizer):  # A later `model.compile` replaced it.
        return type(model).train_step(model, state, data)
    params, non_trainable, optimizer, metrics = state
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

    def loss(params: list[Array]) -> Tree:
        value, (_, predicted, new, new_metrics) = model.compute_loss_and_updates(
            params, non_trainable, metrics, x, y, sample_weight, True, optimizer
        )
        # Return only the variables that changed, since returning a frozen table would copy it.
        changed = {i: array for i, array in enumerate(new) if array is not non_trainable[i]}
        return value, (predicted, changed, new_metrics)

    params = list(params)
    if model.optimizer.leaves_steps_pending:
        rows = rows_read(loss)(params)
        params, optimizer = model.optimizer.stateless_catch_up(optimizer, params, rows)
    sparse = _embedding_tables(model) if sparse is True else sparse
    differentiate = value_and_grad(loss, has_aux=True, sparse=sparse)
    (value, (predicted, changed, metrics)), grads = differentiate(params)
    params, optimizer = model.optimizer.stateless_apply(optimizer, grads, params)
    if model.optimizer.leaves_steps_pending:
        # A constraint reads every row, so a constrained table must have no pending steps.
        rows = [
            jnp.arange(grad.shape[0]) if variable.constraint and is_sparse(grad) else None
            for variable, grad in zip(model.trainable_variables, grads, strict=True)
        ]
        params, optimizer = model.optimizer.stateless_catch_up(optimizer, params, rows)
    params = [
        param if variable.constraint is None else variable.constraint(param)
        for variable, param in zip(model.trainable_variables, params, strict=True)
    ]
    with keras.StatelessScope(list(zip(model.metrics_variables, metrics, strict=True))) as scope:
        tracker = next(metric for metric in model.metrics if metric.name == "loss")
        tracker.update_state(value, sample_weight=len(jax.tree.leaves(x)[0]))
        logs = model.compute_metrics(x, y, predicted, sample_weight)
    metrics = list(map(scope.get_current_value, model.metrics_variables))
    non_trainable = [changed.get(i, array) for i, array in enumerate(non_trainable)]
    return logs, (params, non_trainable, optimizer, metrics)
