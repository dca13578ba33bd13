"""Isolates the parts of JAX's interface that are likeliest to change between releases."""

import jax
from jax.extend.core import JaxprEqn, Primitive

from ._jaxprs import ALIASES, CONTROL_FLOW, STEP_OR_FUSE
from ._types import Tree

# The name of the jitted function around every back-end operation, by which jaxprs show such a call.
BACKEND_CALL = "on_rows"


def is_traced(*trees: Tree) -> bool:
    """Returns whether any value is being traced, as under jit, vmap or differentiation.

    Args:
        *trees: Pytrees, whose leaves need not be arrays.

    Returns:
        True if any leaf is a tracer.
    """
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_stored(x: jax.Array) -> bool:
    """Returns whether an array is materialized in memory whatever is done with it next.

    A kernel needs its operand in memory, whereas XLA fuses a cast or a scaling into a gather and
    computes only the gathered rows. Handing `table.astype(dtype)` to a kernel would therefore build a
    whole table that XLA would never have built.

    The answer is read from the equation that made the tracer. JAX does not promise the attributes that
    lead there. If they are missing the array counts as materialized, which costs speed at worst, and a
    test fails.

    Args:
        x: An array or a tracer.

    Returns:
        True for a concrete array, an argument of the innermost jit (what lies beyond that cannot be
        seen), the result of control flow, of a barrier or of a back-end operation, and an alias of any
        of these. False for an array that is computed in some other way.
    """
    while hasattr(x, "primal"):  # Unwraps the tracers of differentiation.
        x = x.primal
    eqn = getattr(x, "parent", None)
    if eqn is None:
        return True
    name = eqn.primitive.name
    if name == "jit":
        return bool(eqn.params["name"] == BACKEND_CALL)
    if name in ALIASES:
        return all(map(is_stored, getattr(eqn, "in_tracers", ())))
    return name in CONTROL_FLOW | {"optimization_barrier", STEP_OR_FUSE}


def is_ref(x: jax.Array) -> bool:
    """Returns whether `x` is a mutable `jax.Ref`, or a tracer of one."""
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def varying_axes(x: jax.typing.ArrayLike) -> frozenset[str]:
    """Returns the mesh axes over which an array may differ between devices inside shard_map.

    Args:
        x: An array or a tracer.

    Returns:
        The names of the axes over which `x` is typed as varying. Outside shard_map there are none.
    """
    return jax.typeof(x).mat.varying


def holder_of_jaxprs(name: str) -> Primitive:
    """Creates a primitive whose own lowering rule runs the jaxprs in its parameters.

    From JAX 0.12, some operations are expanded in a pass before lowering. A primitive whose jaxprs hold
    such an operation must take part in that pass unless it opts out. This primitive opts out, which is
    safe because `mlir.lower_fun` expands those operations too.

    Args:
        name: The primitive's name.

    Returns:
        A primitive with multiple results and no rules yet.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    return primitive


def operands_of_custom_vmap(eqn: JaxprEqn) -> Tree:
    """Returns the arguments of a `custom_vmap` function, with the atoms of its equation as leaves."""
    return jax.tree.unflatten(eqn.params["in_tree"], eqn.invars)[1]


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """Counts the kinds of a scan's operands, which are constants, then carries, then scanned arrays.

    Args:
        eqn: A `scan` equation.

    Returns:
        The number of constants and the number of carries.
    """
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()  # From JAX 0.12.
    return len(consts), len(carry)
