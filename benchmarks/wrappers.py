"""Times what accumulating gradients and skipping bad steps add to a whole step of Adam."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxsparse

from .jax_steps import LAZY, flat
from .measure import Contender, Result, race_and_free
from .workloads import Batch, Workload

MICRO_BATCH = Workload("512 bags of 20", (1_000_000,), 32, 512 * 20, bag=20)
ADAM = LAZY["adam"]
FORMS = "two calls", "one call"


def _contender(
    tx: optax.GradientTransformation, workload: Workload, batches: list[Batch], form: str
) -> Contender:
    """Returns the donated step, with `apply_gradients` for "one call" and otherwise as in optax."""

    def loss(table: Array, ids: Array, targets: Array) -> Array:
        return jnp.sum((jaxsparse.embedding_bag(table, ids) - targets) ** 2)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(table: Array, state: Any, ids: Array, targets: Array) -> Any:
        value, grad = jaxsparse.value_and_grad(loss)(table, ids, targets)
        if form == "one call":
            return *jaxsparse.apply_gradients(tx, grad, state, table), value
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state, value

    table = jnp.zeros((workload.rows[0], workload.width))
    state = tx.init(table)
    inputs = [(jnp.array(batch[0].ids), jnp.array(batch[0].values)) for batch in batches]

    def step(i: int) -> None:
        nonlocal table, state
        table, state, _ = jax.block_until_ready(update(table, state, *inputs[i]))

    if not isinstance(tx, jaxsparse.MultiSteps):
        return Contender(step, lambda: flat([table]))

    def step_if_due(i: int) -> None:
        if int(state.mini_step) == len(state.acc_ids) - 1:
            step(i)

    return Contender(step, None, step_if_due)


def waiting(workload: Workload, form: str) -> dict[str, Contender]:
    """Returns a plain step, and the calls of `MultiSteps` that only wait. Its k-th are not timed."""
    txs = {"plain": ADAM}
    txs |= {f"k = {k}": jaxsparse.MultiSteps(ADAM, k, slots=workload.ids) for k in (4, 64)}
    batches = workload.batches()
    return {name: _contender(tx, workload, batches, form) for name, tx in txs.items()}


def if_finite(workload: Workload, form: str) -> dict[str, Contender]:
    """Returns a plain step, and one under `optax.apply_if_finite`, both lifted and as it is."""
    stock = optax.apply_if_finite(ADAM, 3)
    txs = {"plain": ADAM, "lifted": jaxsparse.lift(stock), "not lifted": stock}
    batches = workload.batches()
    return {name: _contender(tx, workload, batches, form) for name, tx in txs.items()}


def wrappers(rounds: int, workload: Workload = MICRO_BATCH) -> Iterator[Result]:
    """Races `MultiSteps` and `apply_if_finite` against the plain step that is written the same way."""
    for group, build in ("MultiSteps, waiting", waiting), ("apply_if_finite", if_finite):
        for form in FORMS:
            yield group, form, race_and_free(build(workload, form), rounds)
