"""Pieces that several rules share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._backend import is_half


class Decay(NamedTuple):
    """A moving average's weights. `take` is kept apart because 1 - float32(0.999) is off by 1e-5."""

    keep: Any
    take: Any

    @classmethod
    def of(cls, beta: Any, name: str) -> "Decay":
        dtype = getattr(beta, "dtype", None)
        if is_half(dtype):
            raise ValueError(
                f"{name} is {dtype}, which rounds values near 1 so badly that training gives NaN. "
                "Pass a Python float; to optax.inject_hyperparams, hyperparam_dtype=jnp.float32."
            )
        return cls(beta, 1 - beta)

    def blend(self, average: Array, sample: Array) -> Array:
        return self.take * sample + self.keep * average

    def correction(self, count: Any) -> Any:
        """The total weight of `count` samples, by which an average that began at zero is divided."""
        if isinstance(count, int | float):
            return 1 - self.keep**count
        # A concrete integer exponent would be multiplied out, and so round otherwise than under jit.
        return 1 - self.keep ** jnp.asarray(count, float)


def squared(x: Array) -> Array:
    return (x.conj() * x).real if jnp.iscomplexobj(x) else x * x


def mean_square(x: Array) -> Array:
    return jnp.mean(squared(x), axis=-1, keepdims=True)
