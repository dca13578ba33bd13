"""Pieces that several rules share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..._backend import is_half


class EmaWeights(NamedTuple):
    """A moving average's weights. The second is kept apart: 1 - float32(0.999) is off by 1e-5."""

    decay: Any
    one_minus_decay: Any

    @classmethod
    def of(cls, beta: ArrayLike, name: str) -> "EmaWeights":
        dtype = getattr(beta, "dtype", None)
        if is_half(dtype):
            raise ValueError(
                f"{name} is {dtype}, which rounds values near 1 so badly that training gives NaN. "
                "Pass a Python float; to optax.inject_hyperparams, hyperparam_dtype=jnp.float32."
            )
        return cls(beta, 1 - beta)

    def blend(self, average: Array, sample: Array) -> Array:
        return self.one_minus_decay * sample + self.decay * average

    def correction(self, count: ArrayLike) -> Array:
        """The total weight of `count` samples, by which an average that began at zero is divided."""
        if isinstance(count, int | float):
            return 1 - self.decay**count
        # A concrete integer exponent would be multiplied out, and so round otherwise than under jit.
        return 1 - self.decay ** jnp.asarray(count, float)


def squared(x: Array) -> Array:
    return (x.conj() * x).real if jnp.iscomplexobj(x) else x * x


def mean_square(x: Array) -> Array:
    return jnp.mean(squared(x), axis=-1, keepdims=True)
