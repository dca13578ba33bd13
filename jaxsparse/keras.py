"""Makes Keras 3's `fit` take sparse steps, on its JAX back end.

`compile` replaces the model's `train_step` with one that uses `jaxsparse.value_and_grad`, and wraps
an optax transformation as the model's optimizer.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import keras
import optax
from jax import Array

from ._autodiff import value_and_grad
from ._optim import apply_gradients
from ._optim.lift import lift_if_needed
from ._types import Tree, TreeDef

__all__ = ["compile"]

# What Keras passes to `train_step`: the trainable, non-trainable, optimizer and metric variables.
_State = tuple[list[Array], list[Array], list[Array], list[Array]]


def compile(model: keras.Model, tx: optax.GradientTransformation, **kwargs: Any) -> None:
    """Compiles a model like `model.compile`, so that `fit` takes sparse steps in place with `tx`.

    Metrics, callbacks, `evaluate` and constraints work as usual, and `save_weights` and
    `load_weights` include the optimizer's state. A callback that sets the learning rate raises an
    error, so give `tx` a schedule instead.

    Args:
        model: The model, which is changed in place. Its class must not override `train_step`.
        tx: The optimizer, as an optax transformation. It receives the parameters as a list, in the
            order of `model.trainable_variables`. A stock optax transformation is wrapped in
            `jaxsparse.lift` automatically.
        **kwargs: The other arguments of `model.compile`, such as `loss` and `metrics`.

    >>> model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 1, "zeros")])
    >>> jaxsparse.keras.compile(model, jaxsparse.sgd(0.5), loss="mse")
    >>> _ = model.fit(jnp.array([2]), jnp.ones((1, 1)), verbose=0)
    >>> model.get_weights()[0][:4, 0].tolist()
    [0.0, 0.0, 1.0, 0.0]
    """
    _check(model, tx, kwargs)
    model.compile(optimizer=_Optimizer(lift_if_needed(tx)), **kwargs)
    model.train_step = functools.partial(_train_step, model)
    if model.built:  # `load_weights` skips the state of an optimizer that is not built.
        model.optimizer.build(model.trainable_variables)


def _check(model: keras.Model, tx: object, kwargs: dict[str, Any]) -> None:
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

    def __init__(self, tx: optax.GradientTransformation) -> None:
        super().__init__(learning_rate=lambda: math.inf, name="jaxsparse")
        # Keras's attribute tracking would rebuild the NamedTuple `tx` and lose its type.
        self._transformation = lambda: tx

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Initializes the optax state, and adds a Keras variable for each of its leaves."""
        if self.built:
            return
        if any(variable.overwrite_with_gradient for variable in variables):
            raise ValueError("float8 training is not supported. Use one of Keras's own optimizers.")
        super().build(variables)
        self._structure: TreeDef
        leaves, self._structure = jax.tree.flatten(
            self._transformation().init([v.value for v in variables])
        )
        for number, leaf in enumerate(map(jax.numpy.asarray, leaves)):
            self.add_variable(
                leaf.shape,
                lambda *_, leaf=leaf, **__: leaf,
                leaf.dtype.name,
                name=f"state_{number}",
            )

    def stateless_apply(
        self, optimizer_variables: list[Array], grads: Tree, trainable_variables: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Takes one step, and returns the new parameters and the optimizer's new variables."""
        iterations, *leaves = optimizer_variables
        state = self._structure.unflatten(leaves)
        params, state = apply_gradients(self._transformation(), grads, state, trainable_variables)
        return params, [iterations + 1, *jax.tree.leaves(state)]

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


def _train_step(model: keras.Model, state: _State, data: Tree) -> tuple[dict[str, Array], _State]:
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

    (value, (predicted, changed, metrics)), grads = value_and_grad(loss, has_aux=True)(list(params))
    params, optimizer = model.optimizer.stateless_apply(optimizer, grads, list(params))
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
