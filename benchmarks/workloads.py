"""Tables, and batches of ids and values for them."""

import dataclasses
from typing import NamedTuple

import numpy as np

BATCHES = 32
ZIPF_EXPONENT = 1.05


class Gradient(NamedTuple):
    ids: np.ndarray  # With repeats, in no order.
    values: np.ndarray


Batch = list[Gradient]  # One for each table.


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    rows: tuple[int, ...]
    width: int
    ids: int
    zipf: bool = True

    def batches(self) -> list[Batch]:
        rng = np.random.default_rng(0)
        tables = [self.draw_ids(rng, rows) for rows in self.rows]
        return [
            [
                Gradient(ids[i], rng.standard_normal((self.ids, self.width), np.float32))
                for ids in tables
            ]
            for i in range(BATCHES)
        ]

    def draw_ids(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        if not self.zipf:
            return rng.integers(0, rows, (BATCHES, self.ids), np.int32)
        cumulative = np.cumsum(np.arange(1, rows + 1) ** -ZIPF_EXPONENT)
        ranks = np.searchsorted(cumulative, rng.random((BATCHES, self.ids)) * cumulative[-1])
        return rng.permutation(rows).astype(np.int32)[ranks]


RECSYS = Workload("recsys", (1_000_000,), 64, 16_384)
SIX = (
    RECSYS,
    Workload("uniform", (1_000_000,), 64, 16_384, zipf=False),
    Workload("small", (1_000_000,), 64, 256),
    Workload("narrow", (10_000_000,), 16, 65_536),
    Workload("wide", (200_000,), 512, 4_096),
    Workload("hot", (20_000,), 32, 100_000, zipf=False),
)
MANY = Workload("26 tables", tuple(round(x) for x in np.geomspace(10, 2_000_000, 26)), 32, 2_048)
TABLE_SWEEP = tuple(Workload(f"10^{e} rows", (10**e,), 16, 16_384) for e in range(4, 8))
BATCH_SWEEP = tuple(
    dataclasses.replace(RECSYS, name=f"{factor}x batch", ids=factor * RECSYS.ids)
    for factor in (1, 2, 5, 10)
)
