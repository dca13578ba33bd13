"""Times the lookup of raw 64-bit ids, and a pooled Adam step in which some ids are new."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import jaxsparse
import jaxsparse_torch
from jaxsparse import IdMap, encode_ids

from .jax_steps import EPS, LAZY, RATE, backend
from .measure import Contender
from .workloads import Batch, Workload

_LOAD, _NEW, _MAX_PROBES = 0.8, 0.1, 128
_assign = jax.jit(lambda id_map, keys: id_map.assign(keys)[2], donate_argnums=0)


def _raw_ids(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**63, size=count)


def _filled(capacity: int, *parts: np.ndarray) -> IdMap:
    return functools.reduce(_assign, map(encode_ids, parts), IdMap(capacity))


def lookups(workload: Workload, backends: list[str], with_fbgemm: bool) -> dict[str, Contender]:
    """Returns contenders that look up ids which are all present, in maps that are 80% full."""
    (capacity,) = workload.rows
    held = _raw_ids(int(_LOAD * capacity), 0)
    id_map = _filled(capacity, held)
    held = held[np.asarray(id_map.lookup(encode_ids(held))) >= 0]
    batches = held[workload.draw_ids(np.random.default_rng(0), len(held))]
    contenders = {"fbgemm": _fbgemm_lookup(capacity, held, batches)} if with_fbgemm else {}
    return contenders | {on: _lookup(id_map, batches, on) for on in backends}


def _lookup(id_map: IdMap, batches: np.ndarray, on: str) -> Contender:
    keys = [jnp.array(encode_ids(ids)) for ids in batches]
    lookup = jax.jit(lambda id_map, keys: id_map.lookup(keys))
    with backend(on):
        lookup(id_map, keys[0])
    return Contender(
        lambda i: lookup(id_map, keys[i]).block_until_ready(),
        lambda: _hits([lookup(id_map, batch) for batch in keys]),
    )


def _fbgemm_lookup(capacity: int, held: np.ndarray, batches: np.ndarray) -> Contender:
    """Returns FBGEMM's lookup. FBGEMM cannot insert on the CPU, so this fills its table for it."""
    import fbgemm_gpu  # noqa: F401

    identities = torch.ops.fbgemm.create_zch_buffer(capacity, long_type=True)[0]
    find = functools.partial(
        torch.ops.fbgemm.zero_collision_hash,
        identities=identities,
        max_probe=_MAX_PROBES,
        circular_probe=True,
        readonly=True,
    )
    table, homes = identities.numpy()[:, 0], find(torch.tensor(held))[0].numpy()
    while len(held):  # This is the linear probing that FBGEMM's lookup expects.
        free = table[homes] < 0
        table[homes[free]] = held[free]
        waits = table[homes] != held
        held, homes = held[waits], (homes[waits] + 1) % capacity
    ids = list(map(torch.tensor, batches))
    return Contender(
        lambda i: find(ids[i], disable_fallback=True),
        lambda: _hits([find(batch, disable_fallback=True)[0] for batch in ids]),
    )


def _hits(rows: list[Any]) -> np.ndarray:
    return np.array([np.mean(np.asarray(batch) >= 0) for batch in rows])


def streaming(workload: Workload, batches: list[Batch], on: str, mapped: bool) -> Contender:
    """Returns a contender that takes a pooled Adam step on the back end `on`.

    If `mapped`, the step is given raw ids in place of rows. The map is then full, and a tenth of each
    batch's distinct ids are new, so that each of those evicts another id.
    """
    tx, (capacity,) = LAZY["adam"], workload.rows

    @functools.partial(jax.jit, donate_argnums=0)
    def update(carry: tuple[Array, Any, Any], ids: Array, targets: Array) -> Any:
        table, state, id_map = carry
        if mapped:
            ids, fresh, id_map = id_map.assign(ids)
            table, state = jaxsparse.reset_rows(tx, table, state, fresh, 0.0)
        value, grad = jaxsparse.value_and_grad(
            lambda table: jnp.sum((jaxsparse.embedding_bag(table, ids) - targets) ** 2)
        )(table)
        return (*jaxsparse.apply_gradients(tx, grad, state, table), id_map), value

    table, targets = (
        jnp.zeros((capacity, workload.width)),
        [jnp.array(b[0].values) for b in batches],
    )
    stream = _Stream([batch[0].ids for batch in batches])
    id_map = _filled(capacity, _raw_ids(2 * capacity, 1), *stream.old) if mapped else None
    carry = table, tx.init(table), id_map
    ids = jnp.array(encode_ids(stream.old[0]) if mapped else stream.rows[0])
    with backend(on):
        compiled = update.lower(carry, ids, targets[0]).compile()
    memory, expected = compiled.memory_analysis(), None
    assert memory is not None

    def prepare(i: int) -> None:
        nonlocal ids, expected
        if (id_map := carry[2]) is not None:
            given = int(id_map.size) + int(id_map.evictions)
            assert expected in (None, given), "The step's new ids were not the planned ones."
            expected = given + stream.counts[i]
        ids = jnp.array(encode_ids(stream.raw(i)) if mapped else stream.rows[i]).block_until_ready()

    def step(i: int) -> None:
        nonlocal carry
        carry, _ = update(carry, ids, targets[i])
        carry[0].block_until_ready()

    temporaries = memory.temp_size_in_bytes / (workload.ids * workload.width * 4)
    return Contender(step, None, prepare, temporaries=temporaries)


def streaming_in_torch(
    workload: Workload, batches: list[Batch], fused: bool, mapped: bool
) -> Contender:
    """Returns a contender that takes the step of `streaming` with the bridge, on the CPU.

    Args:
        workload: The size of the table.
        batches: The rows of each batch, and its targets.
        fused: Whether the optimizer is fused with the layer.
        mapped: Whether the step is given raw ids, as in `streaming`. It then calls the map, and resets
            the weights and the state of the fresh rows.
    """
    (capacity,), stream = workload.rows, _Stream([batch[0].ids for batch in batches])
    table = torch.zeros(capacity + 1, workload.width)
    bag = jaxsparse_torch.EmbeddingBag.from_pretrained(
        table, freeze=False, mode="sum", padding_idx=capacity
    )
    optimizer = jaxsparse_torch.SparseAdam(bag.parameters(), lr=RATE, eps=EPS)
    if fused:
        optimizer.fuse(bag)
    targets = [torch.tensor(batch[0].values) for batch in batches]
    id_map, ids, expected = jaxsparse_torch.IdMap(capacity), torch.empty(0), None
    for raw in (_raw_ids(2 * capacity, 1), *stream.old) if mapped else ():
        id_map(torch.from_numpy(raw))

    def prepare(i: int) -> None:
        nonlocal ids, expected
        if mapped:
            given = int(id_map.size) + int(id_map.evictions)
            assert expected in (None, given), "The step's new ids were not the planned ones."
            expected = given + stream.counts[i]
        ids = torch.tensor(stream.raw(i) if mapped else stream.rows[i], dtype=torch.int64)

    def step(i: int) -> None:
        rows = ids
        if mapped:
            rows, fresh = id_map(ids)
            bag.weight.detach().index_fill_(0, fresh, 0.0)
            optimizer.reset_rows(bag.weight, fresh)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(bag(rows), targets[i], reduction="sum").backward()
        optimizer.step()

    return Contender(step, None, prepare)


class _Stream:
    """Turns batches of rows into raw ids, of which a tenth change each time that a batch is used."""

    def __init__(self, rows: list[np.ndarray]) -> None:
        rng, names = np.random.default_rng(2), _raw_ids(np.max(rows) + 1, 3)
        chosen = [rng.choice(x, int(_NEW * len(x)), replace=False) for x in map(np.unique, rows)]
        self.rows, self.old = rows, [names[batch] for batch in rows]
        self.counts, self._is_new = list(map(len, chosen)), list(map(np.isin, rows, chosen))
        self._turns = itertools.count(1)

    def raw(self, i: int) -> np.ndarray:
        return self.old[i] ^ self._is_new[i] * next(self._turns)
