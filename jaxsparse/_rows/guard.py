"""Gives the row numbers of `SparseRows` an opaque dtype, on which arithmetic raises an error.

Stock optax and `jax.tree.map` treat every leaf as a gradient. They would scale plain integer
indices by the learning rate, and silently train the wrong rows. Hiding the indices in the treedef
would break jit and collectives. So the indices stay a leaf, but are *sealed* in a dtype that can be
moved and not computed on.

JAX lets a library define only one kind of opaque dtype, that of a random key, so sealed indices are
keys from which no random number is ever drawn. JAX prints the dtype's tag when it refuses an
operation, so the tag is the advice that the user needs.

Pickled leaves hold `_refuse` by its path and `ADVICE` by its text, so neither may change.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

ADVICE = (
    "SparseRows indices are not numbers: wrap a stock optax transformation in jaxsparse.lift, and "
    "use jaxsparse.global_norm, jaxsparse.psum, or tree.map with is_leaf=jaxsparse.is_sparse"
)


def _refuse(*_: object) -> NoReturn:
    raise TypeError(ADVICE)


_ROW = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jaxsparse_row",
    tag=ADVICE,
)


def seal(rows: Array, table_rows: int) -> Array:
    """Returns the int32 row numbers `rows`, which run from 0 to `table_rows`, in the opaque dtype.

    What is kept is the distance from the end of the table. `zeros_like` of a sealed array is then
    all padding, and not a list that touches row 0.
    """
    data = (table_rows - rows).astype(jnp.uint32)[:, None]
    return jax.random.wrap_key_data(data, impl=_ROW)


def unseal(sealed: Array, table_rows: int) -> Array:
    """Returns the int32 row numbers that `seal` was given for a table of `table_rows` rows."""
    return table_rows - jax.random.key_data(sealed)[..., 0].astype(jnp.int32)


def is_sealed(leaf: object) -> bool:
    """Returns whether `leaf` has the opaque dtype.

    The test is by the dtype's tag, since an unpickled dtype does not compare equal to the original.
    """
    return ADVICE in str(getattr(leaf, "dtype", ""))
