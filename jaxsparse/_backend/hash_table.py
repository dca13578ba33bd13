"""The hash table of an id map, and the definition of its operations in portable XLA.

A slot's number is its id's row. Slots come in buckets of WIDTH, and an id may lie in either of two
buckets, which lets the table fill almost evenly (Azar et al., "Balanced Allocations", 1999). Ids never
move and are only ever replaced, so there are no tombstones and a lookup reads a fixed number of slots.

`insert` is defined one id at a time. First every id that is present gets the call's stamp. Then each
other id, in order, takes a free slot of the emptier bucket, or else the slot with the oldest stamp,
unless that stamp is the call's own. Ties go to the first bucket and the first slot.

The hash and the arrays are a stored format. csrc/hash_table.cc has the kernels.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .precision import scramble

WIDTH = 16
_U32 = np.uint32
_GOLDEN = _U32(0x9E3779B9)
_OLDEST = _U32(2**31)  # Greater ages count alike, which leaves higher scores for free slots.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HashTable:
    keys: Array  # uint32[buckets, WIDTH, 2], the low word first. A free slot holds zeros.
    stamps: Array  # uint32[buckets, WIDTH]: when each slot was last used, or 0 if it is free.
    capacity: int = dataclasses.field(metadata={"static": True})  # Later slots are never used.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Find:
    """The slot of each key, or -1."""

    table: HashTable
    keys: Array  # uint32[n, 2]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Insert:
    """A slot for each key that is `wanted`, as far as there is room."""

    table: HashTable
    keys: Array
    wanted: Array  # bool[n]
    stamp: Array  # uint32, not 0.


class Inserted(NamedTuple):
    slots: Array
    fresh: Array  # The slot where a key first got it, and -1 elsewhere.
    evictions: Array  # uint32
    table: HashTable


def find(task: Find) -> Array:
    return _matching(task.keys, _Candidates.of(task.table, task.keys))


def insert(task: Insert) -> Inserted:
    """Places many ids at once, yet as if one by one.

    Each round takes the earliest ids that still wait, and places those that share no bucket with an
    earlier one: Blelloch et al., "Internally Deterministic Parallel Algorithms Can Be Fast", 2012.
    """
    count = len(task.keys)
    slots = jnp.where(task.wanted, find(Find(task.table, task.keys)), -1)
    table = dataclasses.replace(task.table, stamps=_put(task.table.stamps, slots, task.stamp))
    missing = task.wanted & (slots < 0)
    queue = jnp.nonzero(missing, size=count, fill_value=count)[0].astype(jnp.int32)
    lanes = min(count, max(256, count // 32))

    def refilled(places: Array, taken: Array) -> tuple[Array, Array]:
        idle = places == count
        turns = taken + jnp.cumsum(idle, dtype=jnp.int32) - 1
        following = queue.at[turns].get(mode="fill", fill_value=count)
        return jnp.where(idle, following, places), turns[-1] + 1

    def place(carry: tuple[Inserted, Array, Array]) -> tuple[Inserted, Array, Array]:
        (slots, fresh, evictions, table), places, taken = carry
        keys, waits = task.keys.at[places].get(mode="clip"), places < count
        candidates = _Candidates.of(table, keys)
        found = _matching(keys, candidates)  # A repeat finds what its first occurrence was given.
        best, score = _best(candidates, task.stamp)
        contends = waits & (found < 0) & (score > 0)
        wins = contends & _is_earliest(jnp.where(contends, places, count), candidates.buckets)
        given = jnp.where(wins, best, -1)
        result = Inserted(
            slots.at[places].set(jnp.maximum(found, given), mode="drop"),
            fresh.at[places].set(given, mode="drop"),
            evictions + jnp.sum(wins & (score <= _OLDEST), dtype=_U32),
            HashTable(
                _put(table.keys, given, keys), _put(table.stamps, given, task.stamp), table.capacity
            ),
        )
        return result, *refilled(jnp.where(contends & ~wins, places, count), taken)

    # Made from an operand, so that inside shard_map they vary between devices as it does.
    result = Inserted(slots, jnp.full_like(slots, -1), jnp.zeros_like(task.stamp), table)
    start = refilled(jnp.full_like(slots, count, shape=lanes), jnp.zeros_like(slots, shape=()))
    return lax.while_loop(lambda carry: jnp.any(carry[1] < count), place, (result, *start))[0]


class _Candidates(NamedTuple):
    """The two buckets of each of n keys."""

    buckets: Array  # [n, 2]
    slots: Array  # [n, 2, WIDTH], and -1 past the capacity.
    keys: Array
    stamps: Array

    @classmethod
    def of(cls, table: HashTable, keys: Array) -> "_Candidates":
        count, low, high = _U32(len(table.keys)), keys[:, 0], keys[:, 1]
        mixed = scramble(low ^ scramble(high + _GOLDEN))
        first = mixed % count
        apart = 1 + scramble((high ^ mixed) + _GOLDEN) % _U32(max(len(table.keys) - 1, 1))
        buckets = jnp.stack([first, (first + apart) % count], axis=1).astype(jnp.int32)
        slots = buckets[:, :, None] * WIDTH + jnp.arange(WIDTH, dtype=jnp.int32)[None, None]
        held = (x.at[buckets].get(mode="promise_in_bounds") for x in (table.keys, table.stamps))
        return cls(buckets, jnp.where(slots < table.capacity, slots, -1), *held)


def _matching(keys: Array, candidates: _Candidates) -> Array:
    low, high = (candidates.keys[..., i] == keys[:, i, None, None] for i in range(2))
    return jnp.where(low & high & (candidates.stamps != 0), candidates.slots, -1).max(axis=(1, 2))


def _best(candidates: _Candidates, stamp: Array) -> tuple[Array, Array]:
    """The slot that each key would take, and its score: above _OLDEST if free, and 0 if it cannot."""
    exists = candidates.slots >= 0
    free = exists & (candidates.stamps == 0)
    ages = jnp.where(exists, jnp.minimum(stamp - candidates.stamps, _OLDEST), 0)
    scores = jnp.where(free, _OLDEST + jnp.sum(free, axis=2, keepdims=True, dtype=_U32), ages)
    scores, slots = (x.reshape(len(x), -1) for x in (scores, candidates.slots))
    best = jnp.argmax(scores, axis=1, keepdims=True)
    return jnp.take_along_axis(slots, best, axis=1)[:, 0], scores.max(axis=1)


def _is_earliest(places: Array, buckets: Array) -> Array:
    """Whether each is the least of the places that have either of its buckets.

    Buckets share cells, so that a round's cost does not follow the capacity. That only delays an id.
    """
    size = 32 * len(places)
    cells, claims = buckets % size, jnp.broadcast_to(places[:, None], buckets.shape)
    earliest = jnp.full(size, jnp.iinfo(jnp.int32).max, jnp.int32).at[cells].min(claims)
    return jnp.all(earliest[cells] == claims, axis=1)


def _put(array: Array, slots: Array, values: Array) -> Array:
    place = array.at[slots // WIDTH, slots % WIDTH]
    return place.set(values, mode="drop", wrap_negative_indices=False)
