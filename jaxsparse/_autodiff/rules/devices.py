"""Primitives that move a table's gradient between devices."""

from jax.extend.core import JaxprEqn

from ..._rows.collectives import gathered
from ..forms import Form, Piece, Value, blocked, each
from ..interpreter import form_rule


@form_rule("sharding_constraint", "reshard", "mesh_cast", "pvary")
def _placement(_: JaxprEqn, x: Value) -> Form:
    return x.form


@form_rule("psum", "psum_invariant")
def _psum(eqn: JaxprEqn, *operands: Value) -> list[Form]:
    """Inside shard_map, the transpose of using a replicated table on every device."""
    axes = eqn.params["axes"]
    if eqn.params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return [blocked(eqn, [x.form]) for x in operands]

    def from_all(piece: Piece) -> Piece:
        return piece.having(gathered(piece.indices, axes), gathered(piece.values, axes))

    return [each(eqn, x.form, from_all) for x in operands]
