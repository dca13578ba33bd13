import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse
from jaxsparse import SparseRows, catch_up, select_rows
from tests.helpers import assert_close, assert_same_bits, normal
from tests.tables.optimizers import OPTIMIZERS, of_items, only, parameters, train_on_ids
from tests.tables.test_reset import ADAM, BY_SIZE, EXACT, ONES, each_optimizer, used_state

ROWS = np.array([9, -1, 3, 3, 4, -1, 0])


@each_optimizer
def test_rows_take_their_state_along_and_new_ones_get_that_of_init(name):
    tx, params = OPTIMIZERS[name], parameters()
    state, values = used_state(tx, params), normal(5, 7, 4)
    new_params, new_state = select_rows(tx, params, state, only(items=ROWS), only(items=values))

    def expected(old, fresh):
        new = np.asarray(old)[ROWS]
        new[ROWS < 0] = np.asarray(fresh)[ROWS < 0]
        return new

    assert_same_bits(new_params, {**params, "items": expected(params["items"], values)})
    assert_same_bits(
        new_state,
        jax.tree.map_with_path(
            lambda path, old, fresh: expected(old, fresh) if of_items(path, old) else old,
            state,
            tx.init(new_params),
        ),
    )


def test_masks_traced_ids_and_empty_tables():
    table = jnp.arange(10, dtype=jnp.bfloat16)
    state = ADAM.init(table)
    assert_same_bits(select_rows(ADAM, table, state, table > 6)[0], table[7:])
    traced = jax.jit(lambda rows: select_rows(ADAM, table, state, rows, 5)[0])
    assert traced(jnp.array([9, -1, 10, -3])).tolist() == [9, 5, 5, 5]
    assert select_rows(ADAM, *select_rows(ADAM, table, state, []), [-1])[0].tolist() == [0]


@pytest.mark.parametrize("shape", [(4, 1), (4, 2, 1)])
def test_gradients_that_wait_in_multi_steps_follow_their_rows(shape):
    tx = jaxsparse.MultiSteps(jaxsparse.sgd(1.0), 2, slots=4, use_grad_mean=False)
    table = jnp.zeros(shape)
    table, state = train_on_ids(tx, table, tx.init(table), [1, 2])
    with pytest.raises(ValueError, match="clones row 2"):
        select_rows(tx, table, state, [2, 2])
    table, _ = train_on_ids(tx, *select_rows(tx, table, state, [-1, 0, 0, 1]), [0, -1])
    assert_close(table, (np.ones(shape).T * [-1, 0, 0, -1]).T)


def test_exact_adamw_keeps_pending_steps_and_freezes_by_position():
    tx = jaxsparse.freeze_rows(EXACT, np.arange(3) == 0)

    @jax.jit
    def idle(table, state):
        return jaxsparse.apply_gradients(tx, SparseRows([-1], [0.0], (3,)), state, table)

    table = jnp.ones(3)
    table, state = select_rows(tx, *idle(*idle(table, tx.init(table))), [-1, 0, 2], 1.0)
    assert_close(catch_up(*idle(table, state))[0], 0.99 ** np.array([0, 1, 3]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: select_rows(ONES, s, ADAM, [1]), TypeError, "The order is"),
        (lambda s: select_rows(ADAM, ONES, s, jnp.array([10])), IndexError, "has 10 rows"),
        (lambda s: select_rows(ADAM, ONES, s, [-2]), IndexError, "holds -2"),
        (lambda s: select_rows(ADAM, ONES, s, [1.0]), TypeError, "must be integers"),
        (lambda s: select_rows(ADAM, ONES, s, [[1]]), ValueError, "must be a vector"),
        (lambda s: select_rows(ADAM, ONES, s, [1], ONES), ValueError, "does not broadcast"),
        (
            lambda s: jax.eval_shape(lambda x: select_rows(ADAM, ONES, s, x), ONES[:, 0] > 0),
            TypeError,
            "traced mask",
        ),
        (
            lambda _: select_rows(BY_SIZE, ONES, BY_SIZE.init(ONES), [0] * 20),
            ValueError,
            "is missing",
        ),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ADAM.init(ONES))
