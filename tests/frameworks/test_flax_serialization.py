import jax.numpy as jnp
import pytest
from flax import serialization
from flax.training import train_state

import jaxsparse
from jaxsparse import IdMap, encode_ids
from tests.helpers import assert_same_bits, run_python


class State(train_state.TrainState):
    id_map: IdMap


TX = jaxsparse.adam(0.1)


def state_with(id_map):
    return State.create(apply_fn=None, params={"table": jnp.ones((8, 2))}, tx=TX, id_map=id_map)


def test_a_train_state_with_a_map_round_trips():
    keys = encode_ids([5, 5, 6])
    _, _, id_map = IdMap(8, min_count=2).assign(keys)
    saved = serialization.to_bytes(state_with(id_map))
    restored = serialization.from_bytes(state_with(IdMap(8, min_count=2)), saved).id_map
    assert_same_bits(restored, id_map)
    assert restored.assign(keys)[0].tolist() == [0, 0, 1]
    for other in IdMap(99, min_count=2), IdMap(8):
        with pytest.raises(ValueError, match="that it was saved with"):
            serialization.from_bytes(state_with(other), saved)


def test_flax_may_be_imported_before_or_after():
    program = """
import sys
import jaxsparse
from jaxsparse._tables.flax_hook import register_with_flax
id_map = jaxsparse.IdMap(8)
assert "flax" not in sys.modules
from flax import serialization
print(*serialization.to_state_dict(id_map))
register_with_flax(range, lambda x: {"stop": x.stop}, None)  # As when flax is imported first.
print(serialization.to_state_dict(range(3)))
"""
    assert run_python("-c", program) == "keys stamps clock size evictions\n{'stop': 3}\n"
