"""Row numbers in a dtype of their own, on which arithmetic raises.

Stock optax and `jax.tree.map` treat every leaf as a gradient: they would scale plain integer indices
by the learning rate, and train the wrong rows without a word. Hiding the indices in the treedef would
break jit and collectives. So they stay a leaf, but of a dtype that can be moved and not computed on.

JAX lets a library define one kind of opaque dtype, that of a random key. No key is ever drawn from
this one. JAX prints the dtype's tag in its error, so the tag carries the fix.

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
    """Counts from the end of the table, so that `zeros_like` gives padding."""
    data = (table_rows - rows).astype(jnp.uint32)[:, None]
    return jax.random.wrap_key_data(data, impl=_ROW)


def unseal(sealed: Array, table_rows: int) -> Array:
    return table_rows - jax.random.key_data(sealed)[..., 0].astype(jnp.int32)


def is_sealed(leaf: object) -> bool:
    """By the tag, since an unpickled dtype does not compare equal to ours."""
    return ADVICE in str(getattr(leaf, "dtype", ""))
