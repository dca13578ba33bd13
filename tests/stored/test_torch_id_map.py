"""Pins the state_dict of the bridge's `IdMap`. A change here needs a migration, and a test of it."""

import pytest

torch = pytest.importorskip("torch")
jaxsparse_torch = pytest.importorskip("jaxsparse_torch")


def test_the_state_keeps_its_layout():
    def layout(min_count):
        state = jaxsparse_torch.IdMap(40, min_count=min_count).state_dict()
        return {name: (x.dtype, tuple(x.shape)) for name, x in state.items()}

    plain = {"keys": (3, 16, 2), "stamps": (3, 16), "clock": (), "size": (), "evictions": ()}
    waiting = {"waiting_keys": (1024, 16, 2), "waiting_stamps": (1024, 16), "counts": (16384,)}
    for min_count, shapes in (1, plain), (2, plain | waiting):
        buffers = {name: (torch.int32, shape) for name, shape in shapes.items()}
        assert layout(min_count) == buffers | {"capacity": (torch.int64, ())}


def test_a_saved_state_keeps_its_meaning(tmp_path):
    id_map = jaxsparse_torch.IdMap(40, min_count=3)
    state = {name: x.clone() for name, x in id_map.state_dict().items()}
    # The id 2^32 + 5 has a row, and the id -2 has been seen twice.
    state["keys"][0, 3], state["stamps"][0, 3] = torch.tensor([5, 1]), 6
    state["waiting_keys"][198, 1], state["waiting_stamps"][198, 1] = torch.tensor([-2, -1]), 7
    state["counts"][16 * 198 + 1] = 2
    state["clock"].fill_(7)
    state["size"].fill_(1)
    torch.save(state, tmp_path / "map.pt")
    id_map.load_state_dict(torch.load(tmp_path / "map.pt", weights_only=True))
    rows, fresh = id_map(torch.tensor([2**32 + 5, -2, 5]))
    assert (rows.tolist(), fresh.tolist()) == ([3, 16, 40], [16])
    assert (id_map.size, id_map.stamps[0, 3]) == (2, 8)
