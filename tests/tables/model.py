"""An id map in plain Python, one id at a time, by the rules in docs/raw-ids.md."""

WORD = 2**32


def scramble(x):
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ x >> shift) * factor % WORD
    return x ^ x >> 16


class Table:
    def __init__(self, capacity):
        self.capacity, self.row_of, self.owner, self.used, self.evictions = capacity, {}, {}, {}, 0

    def buckets(self, id_):
        count, (high, low) = -(-self.capacity // 16), divmod(id_, WORD)
        mixed = scramble(low ^ scramble((high + 0x9E3779B9) % WORD))
        apart = 1 + scramble(((high ^ mixed) + 0x9E3779B9) % WORD) % max(count - 1, 1)
        firsts = 16 * (mixed % count), 16 * ((mixed + apart) % count)
        return [range(first, min(first + 16, self.capacity)) for first in firsts]

    def room_for(self, id_, now):
        buckets = self.buckets(id_)
        if free := max(
            ([row for row in rows if row not in self.owner] for rows in buckets), key=len
        ):
            return free[0]
        stalest = min([*buckets[0], *buckets[1]], key=self.used.get)
        if self.used[stalest] == now:
            return -1
        del self.row_of[self.owner[stalest]]
        self.evictions += 1
        return stalest

    def place(self, ids, now):
        """None is padding."""
        self.used.update((self.row_of[x], now) for x in ids if x in self.row_of)
        fresh = [-1] * len(ids)
        for i, x in enumerate(ids):
            if x is not None and x not in self.row_of and (row := self.room_for(x, now)) >= 0:
                fresh[i], self.row_of[x], self.owner[row], self.used[row] = row, row, x, now
        return [self.row_of.get(x, -1) for x in ids], fresh


class Model(Table):
    """Its counts never fade, which is right while few ids wait."""

    def __init__(self, capacity, min_count):
        super().__init__(capacity)
        self.min_count, self.counts, self.now = min_count, {}, 0

    def assign(self, ids):
        self.now += 1
        for x in ids:
            if x is not None and x not in self.row_of:
                self.counts[x] = self.counts.get(x, 0) + 1
        ready = [
            x if x in self.row_of or self.counts.get(x, 0) >= self.min_count else None for x in ids
        ]
        rows, fresh = self.place(ready, self.now)
        self.counts.update((x, 0) for x, row in zip(ids, fresh, strict=True) if row >= 0)
        return rows, fresh

    def remove(self, ids):
        for x in ids:
            self.counts.pop(x, None)
            if (row := self.row_of.pop(x, None)) is not None:
                del self.owner[row], self.used[row]

    def resized(self, capacity):
        """Returns the new model, and the old row of each new row."""
        new = Model(capacity, self.min_count)
        if self.capacity <= capacity <= -(-self.capacity // 16) * 16:
            new.row_of, new.owner = dict(self.row_of), dict(self.owner)
        else:
            latest_first = sorted(self.owner, key=lambda row: (-self.used[row], row))
            new.place([self.owner[row] for row in latest_first], now=0)
        new.used = {row: self.used[self.row_of[x]] for x, row in new.row_of.items()}
        new.counts, new.now = dict(self.counts), self.now
        new.evictions = self.evictions + len(self.row_of) - len(new.row_of)
        return new, [self.row_of.get(new.owner.get(row), -1) for row in range(capacity)]
