"""The corners of JAX's interface that are likeliest to move between releases."""

import jax
from jax.extend.core import JaxprEqn

from ._types import Tree


def is_traced(*trees: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def varying_axes(x: jax.typing.ArrayLike) -> frozenset[str]:
    """Inside shard_map, the mesh axes along which `x` is typed as differing between devices."""
    return jax.typeof(x).mat.varying


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()  # From JAX 0.12.
    return len(consts), len(carry)
