"""The corners of JAX's interface that are likeliest to move between releases."""

import jax
from jax.extend.core import JaxprEqn, Primitive

from ._jaxprs import ALIASES, CONTROL_FLOW
from ._types import Tree

# The name of the jitted function around every back-end operation, by which jaxprs show such a call.
BACKEND_CALL = "on_rows"


def is_traced(*trees: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_stored(x: jax.Array) -> bool:
    """Whether a traced array is in memory in any case, or only a formula that XLA may never build.

    It is if it is an argument, or comes from a loop or from one of our own steps. What lies beyond
    the innermost jit cannot be seen, and counts as stored. JAX promises none of these attributes, so
    their absence counts as stored too, which costs speed at worst; a test notices.
    """
    while hasattr(x, "primal"):  # It is being differentiated.
        x = x.primal
    eqn = getattr(x, "parent", None)
    if eqn is None:
        return True
    name = eqn.primitive.name
    if name == "jit":
        return bool(eqn.params["name"] == BACKEND_CALL)
    if name in ALIASES:
        return all(map(is_stored, getattr(eqn, "in_tracers", ())))
    return name in CONTROL_FLOW | {"optimization_barrier", "jaxsparse_step_or_fuse"}


def is_ref(x: jax.Array) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def varying_axes(x: jax.typing.ArrayLike) -> frozenset[str]:
    """Inside shard_map, the mesh axes along which `x` is typed as differing between devices."""
    return jax.typeof(x).mat.varying


def holder_of_jaxprs(name: str) -> Primitive:
    """A primitive with several results, whose own lowering rule runs the jaxprs that it holds.

    From JAX 0.12 some operations are expanded in a pass before lowering, and whatever holds one has
    to take part in that pass, unless it says otherwise. `mlir.lower_fun` expands them as well.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    return primitive


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()  # From JAX 0.12.
    return len(consts), len(carry)
