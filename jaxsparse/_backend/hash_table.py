"""Defines the hash table of an id map, and its operations in portable XLA.

The number of the slot that holds a key is that key's row in the embedding table. Slots come in buckets
of WIDTH, and a key may lie in either of two buckets, which lets the table fill almost evenly (Azar et
al., "Balanced Allocations", 1999). Keys never move, and a lookup reads all of both buckets. So
zeroing a slot's key and stamp removes the key, and there are no tombstones.

`insert` is defined one key at a time. First, every key that is already present gets the call's stamp.
Then each other key, in order, takes a free slot of the emptier of its buckets. If both are full, the key
evicts the one with the oldest stamp, unless that stamp is this call's. Ties go to the first bucket and
the first slot.

The hash function and the arrays are a stored format. `kernels/csrc/ops/hash_table.cc` has the kernels.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .precision import scramble
from .task import Task

WIDTH = 16
_U32 = np.uint32
_GOLDEN = _U32(0x9E3779B9)
_OLDEST = _U32(2**31)  # Greater ages count alike, which leaves higher scores for free slots.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HashTable:
    """Holds the keys of an id map, and when each was last used.

    Attributes:
        keys: `uint32[buckets, WIDTH, 2]`, with the low word first. A free slot holds zeros.
        stamps: `uint32[buckets, WIDTH]`: the stamp of each slot's last use, or 0 if it is free.
        capacity: The number of slots in use. The last bucket may have further ones, which stay free.
    """

    keys: Array
    stamps: Array
    capacity: int = dataclasses.field(metadata={"static": True})


class Inserted(NamedTuple):
    """Holds the result of an `Insert`.

    Attributes:
        slots: Each key's slot, or -1 if the key was not wanted or found no room.
        fresh: The slot, at the first occurrence of each key that was newly placed, and -1 elsewhere.
        evictions: The number of keys that lost their slots, as a uint32.
        table: The new hash table.
    """

    slots: Array
    fresh: Array
    evictions: Array
    table: HashTable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Find(Task[Array]):
    """Describes looking up `keys`, which are `uint32[n, 2]`. The result is each key's slot, or -1."""

    table: HashTable
    keys: Array

    @property
    def is_worth_a_call(self) -> bool:
        return len(self.keys) > 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Insert(Task[Inserted]):
    """Describes giving keys their slots, as far as there is room.

    Attributes:
        table: The hash table.
        keys: `uint32[n, 2]`.
        wanted: `bool[n]`. The keys that are not wanted are passed over.
        stamp: The uint32 that marks the slots which this call uses. It must not be 0.
    """

    table: HashTable
    keys: Array
    wanted: Array
    stamp: Array

    @property
    def is_worth_a_call(self) -> bool:
        return len(self.keys) > 0


def find(task: Find) -> Array:
    """Runs a `Find` in portable XLA."""
    if len(task.keys) == 0:
        return jnp.zeros(0, jnp.int32)
    return _matching(task.keys, _Candidates.of(task.table, task.keys))


def insert(task: Insert) -> Inserted:
    """Runs an `Insert` in portable XLA, placing many keys at once with the result of one by one.

    Each round takes the earliest keys that are still waiting, and places those that share no bucket
    with an earlier one. The others wait for the next round. The method is from Blelloch et al.,
    "Internally Deterministic Parallel Algorithms Can Be Fast", 2012.
    """
    if len(task.keys) == 0:
        return Inserted(jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32), jnp.uint32(0), task.table)
    count = len(task.keys)
    slots = jnp.where(task.wanted, find(Find(task.table, task.keys)), -1)
    table = dataclasses.replace(task.table, stamps=_put(task.table.stamps, slots, task.stamp))
    missing = task.wanted & (slots < 0)
    queue = jnp.nonzero(missing, size=count, fill_value=count)[0].astype(jnp.int32)
    lanes = min(count, max(256, count // 32))

    def refilled(places: Array, taken: Array) -> tuple[Array, Array]:
        """Gives each idle lane, which holds `count`, the position of the next key in the queue."""
        idle = places == count
        turns = taken + jnp.cumsum(idle, dtype=jnp.int32) - 1
        following = queue.at[turns].get(mode="fill", fill_value=count)
        return jnp.where(idle, following, places), turns[-1] + 1

    def place(carry: tuple[Inserted, Array, Array]) -> tuple[Inserted, Array, Array]:
        (slots, fresh, evictions, table), places, taken = carry
        keys, waits = task.keys.at[places].get(mode="clip"), places < count
        candidates = _Candidates.of(table, keys)
        # A repeated key finds the slot of its first occurrence.
        found = _matching(keys, candidates)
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

    # The `_like` forms make the loop's carry vary between devices as the keys do, inside shard_map.
    result = Inserted(slots, jnp.full_like(slots, -1), jnp.zeros_like(task.stamp), table)
    start = refilled(jnp.full_like(slots, count, shape=lanes), jnp.zeros_like(slots, shape=()))
    return lax.while_loop(lambda carry: jnp.any(carry[1] < count), place, (result, *start))[0]


def without_slots(table: HashTable, slots: Array) -> HashTable:
    """Frees some slots of a hash table. XLA does so in place, so there is no kernel.

    Args:
        table: The hash table.
        slots: The slots to free. They may repeat, and -1 is padding.

    Returns:
        The new hash table.
    """
    zero = jnp.zeros((), _U32)
    return HashTable(_put(table.keys, slots, zero), _put(table.stamps, slots, zero), table.capacity)


class _Candidates(NamedTuple):
    """Holds the two buckets of each of n keys, and what their slots contain."""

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
    """Returns the slot that each key would take, and that slot's score.

    A free slot scores above _OLDEST, an occupied one scores its age, and 0 means that there is no room.
    """
    exists = candidates.slots >= 0
    free = exists & (candidates.stamps == 0)
    ages = jnp.where(exists, jnp.minimum(stamp - candidates.stamps, _OLDEST), 0)
    scores = jnp.where(free, _OLDEST + jnp.sum(free, axis=2, keepdims=True, dtype=_U32), ages)
    scores, slots = (x.reshape(len(x), -1) for x in (scores, candidates.slots))
    best = jnp.argmax(scores, axis=1, keepdims=True)
    return jnp.take_along_axis(slots, best, axis=1)[:, 0], scores.max(axis=1)


def _is_earliest(places: Array, buckets: Array) -> Array:
    """Says for each key whether it is the earliest, by `places`, that wants either of its buckets.

    Buckets are hashed to a few cells, so that the cost of a round does not grow with the capacity.
    A collision between cells only delays a key to a later round.
    """
    size = 32 * len(places)
    cells, claims = buckets % size, jnp.broadcast_to(places[:, None], buckets.shape)
    earliest = jnp.full(size, jnp.iinfo(jnp.int32).max, jnp.int32).at[cells].min(claims)
    return jnp.all(earliest[cells] == claims, axis=1)


def _put(array: Array, slots: Array, values: Array) -> Array:
    place = array.at[slots // WIDTH, slots % WIDTH]
    return place.set(values, mode="drop", wrap_negative_indices=False)
