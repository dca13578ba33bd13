"""Provides the moving averages and squares that several rules share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..._backend import is_half


class EmaWeights(NamedTuple):
    """Holds the two weights of an exponential moving average.

    The second weight is computed in the caller's precision and stored, because computing it later
    from a float32 decay loses digits: 1 - float32(0.999) has a relative error of 1e-5.

    Attributes:
        decay: The weight of the old average.
        one_minus_decay: The weight of the new sample. Plain momentum sets it to 1.
    """

    decay: Any
    one_minus_decay: Any

    @classmethod
    def of(cls, beta: ArrayLike, name: str) -> "EmaWeights":
        """Builds the weights for a decay rate.

        Args:
            beta: The decay rate.
            name: The name of the user's argument, for the error.

        Returns:
            The weights `beta` and `1 - beta`.

        Raises:
            ValueError: If `beta` has a half-precision dtype.
        """
        dtype = getattr(beta, "dtype", None)
        if is_half(dtype):
            raise ValueError(
                f"{name} is {dtype}, which rounds values near 1 so badly that training gives NaN. "
                "Pass a Python float; to optax.inject_hyperparams, hyperparam_dtype=jnp.float32."
            )
        return cls(beta, 1 - beta)

    def blend(self, average: Array, sample: Array) -> Array:
        """Returns `average` after taking in one more sample."""
        return self.one_minus_decay * sample + self.decay * average

    def correction(self, count: ArrayLike) -> Array:
        """Returns the bias correction 1 − decay^count, by which to divide an average begun at zero."""
        if isinstance(count, int | float):
            return 1 - self.decay**count
        # JAX expands a concrete integer exponent into multiplications, which round differently from
        # the power that it computes under jit. A float exponent gives the same result in both cases.
        return 1 - self.decay ** jnp.asarray(count, float)


def squared(x: Array) -> Array:
    """Returns the squared magnitude of each entry, which is real even if `x` is complex."""
    return (x.conj() * x).real if jnp.iscomplexobj(x) else x * x


def mean_square(x: Array) -> Array:
    """Returns the mean squared magnitude along the last axis, which is kept with size 1."""
    return jnp.mean(squared(x), axis=-1, keepdims=True)
