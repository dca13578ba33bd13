"""Defines the rules for primitives that move a table's gradient between devices."""

from jax.extend.core import JaxprEqn

from ...._jaxprs import PLACEMENTS
from ...._rows.collectives import gathered
from ..interpreter import sparsity_rule
from ..values import Scatter, Sparsity, Value, blocked, each


@sparsity_rule(*PLACEMENTS)
def _placement(_: JaxprEqn, x: Value) -> Sparsity:
    return x.sparsity


@sparsity_rule("psum", "psum_invariant")
def _psum(eqn: JaxprEqn, *operands: Value) -> list[Sparsity]:
    """Sums a sparse array over devices by gathering every device's scatters.

    Inside shard_map, a psum is the transpose of using a replicated table on every device.
    """
    axes = eqn.params["axes"]
    if eqn.params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return [blocked(eqn, [x.sparsity]) for x in operands]

    def from_all(scatter: Scatter) -> Scatter:
        scatter = scatter.expanded()
        return scatter.having(gathered(scatter.indices, axes), gathered(scatter.values, axes))

    return [each(eqn, x.sparsity, from_all) for x in operands]
