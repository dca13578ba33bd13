"""Pins the layout of saved state. A change here needs a migration, and a test of it."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse
from tests.helpers import assert_close

TABLE, ROW = ("float32", (5, 3)), ("float32", (5,))
COUNT = ("int32", ())
FORMATS = {
    "per_row_count": (
        jaxsparse.adam(0.1, per_row_count=True),
        {"[0].count": COUNT, "[0].mu": TABLE, "[0].nu": TABLE, "[0].row_count": ("int32", (5,))},
    ),
    "rowwise_adagrad": (jaxsparse.rowwise_adagrad(0.1), {"[0].sum_of_squares": ROW}),
    "partial_rowwise_adam": (
        jaxsparse.partial_rowwise_adam(0.1),
        {"[0].count": COUNT, "[0].mu": TABLE, "[0].nu": ROW},
    ),
    "rowwise_rmsprop": (
        jaxsparse.rowwise_rmsprop(0.1),
        {"[0].nu": ROW, "[0].row_count": ("int32", (5,))},
    ),
    "ftrl": (jaxsparse.ftrl(0.1), {".count": COUNT, ".linear": TABLE, ".sum_of_squares": TABLE}),
    "track_average": (
        jaxsparse.track_average(jaxsparse.rowwise_adagrad(0.1), 0.9),
        {
            ".count": COUNT,
            ".log_decay": ("float32", ()),
            ".average": TABLE,
            ".row_count": ("int32", (5,)),
            ".inner_state[0].sum_of_squares": ROW,
        },
    ),
    "track_changes": (
        jaxsparse.track_changes(jaxsparse.rowwise_adagrad(0.1)),
        {
            ".taken": COUNT,
            ".checksum": ("uint32", ()),
            ".unchanged": ("bool", (5,)),
            ".dense": ("bool", ()),
            ".inner_state[0].sum_of_squares": ROW,
        },
    ),
    "exact_adamw": (
        jaxsparse.exact_adamw(0.1),
        {
            ".count": COUNT,
            ".mu": TABLE,
            ".nu": TABLE,
            ".owed": ("float32", (5, 6)),
            ".history": ("float32", (8192, 5)),
            ".clock": COUNT,
            ".eps": ("float32", ()),
        },
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_state_keeps_its_layout(name):
    tx, expected = FORMATS[name]
    leaves = jax.tree.leaves_with_path(tx.init(jnp.zeros((5, 3))))
    assert {jax.tree_util.keystr(path): (x.dtype.name, x.shape) for path, x in leaves} == expected


def test_a_saved_record_keeps_its_meaning(backend):
    table = jnp.ones((1, 1))
    state = jaxsparse.exact_adamw(0.1, eps=0.5).init(table)
    state = state._replace(
        mu=table * 3,
        nu=table * 4,
        owed=jnp.array([[-0.25, 0.2, 0.1, 0.5, 0.75, 7]]),
        history=state.history.at[7, 0].set(-0.5),
    )
    table, state = jaxsparse.catch_up(table, state, np.array([0]))
    expected = 0.5 * (0.75 - 0.2 * 3 / (2 + 0.5 * 2)), 1.5, 3
    assert_close((table, state.mu, state.nu), [np.full((1, 1), x) for x in expected])


def test_a_saved_average_keeps_its_meaning():
    table = jnp.ones(3)
    state = jaxsparse.track_average(jaxsparse.sgd(0.1), 0.9).init(table)
    state = state._replace(
        count=jnp.int32(7),
        log_decay=jnp.log(0.5),
        average=jnp.array([5.0, 5.0, 0.0]),
        row_count=jnp.array([7, 5, -1]),
    )
    assert_close(jaxsparse.averaged_params(table, state), np.array([5, 2, 1]))


def test_saved_changes_keep_their_meaning():
    def saved(number, follows, table, **arrays):
        items = f'["params[\'t\']","float32",[3],{table}],["state.dense[\'t\']","bool",[],null]'
        header = f'{{"format":1,"number":{number},"follows":{follows},"items":[{items}]}}'
        arrays |= {"header": np.frombuffer(header.encode(), np.uint8), "values_1": np.array(False)}
        data = b"".join(key.encode() + arrays[key].tobytes() for key in sorted(arrays))
        return {**arrays, "checksum": np.uint32(zlib.crc32(data))}

    first = saved(0, 0, "null", values_0=np.float32([1, 2, 3]))
    second = saved(1, first["checksum"], 0, rows_0=np.int32([2]), values_0=np.float32([9]))
    tx, params = jaxsparse.track_changes(jaxsparse.sgd(0.1)), {"t": jnp.zeros(1)}
    run = jaxsparse.apply_changes(tx, params, tx.init(params), first)
    assert jaxsparse.apply_changes(tx, *run, second)[0]["t"].tolist() == [1, 2, 9]


def test_the_bridge_keeps_its_keys():
    torch = pytest.importorskip("torch")
    import jaxsparse_torch

    def keys(build):
        table = torch.zeros(5, 3, requires_grad=True)
        optimizer, table.grad = build([("t", table)]), torch.ones(5, 3).to_sparse(1)
        optimizer.step()
        return set(optimizer.state_dict()["state"][0])

    moments = {"step", "exp_avg", "exp_avg_sq"}
    assert keys(jaxsparse_torch.ExactAdamW) == {*moments, "owed", "history", "lagging"}
    assert keys(jaxsparse_torch.RowWiseAdagrad) == {"step", "sum"}
    assert keys(jaxsparse_torch.PartialRowWiseAdam) == moments
    assert keys(jaxsparse_torch.RowWiseRMSprop) == {"step", "square_avg", "row_count"}
    assert keys(jaxsparse_torch.Ftrl) == {"step", "linear", "sum_of_squares"}
    saved = keys(lambda params: jaxsparse_torch.OptaxOptimizer(params, jaxsparse.adagrad(0.1)))
    assert saved == {"step", "optax[0].sum_of_squares['t']"}
