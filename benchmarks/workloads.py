"""Defines the shapes that are timed, and draws random batches for them."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

BATCHES = 32
ZIPF_EXPONENT = 1.05


class Gradient(NamedTuple):
    """Holds one table's ids, and a row of values for each id or a target for each bag."""

    ids: np.ndarray  # With repeats, in no order.
    values: np.ndarray


Batch = list[Gradient]  # One for each table.


@dataclasses.dataclass(frozen=True)
class Workload:
    """Describes tables of one width by their lengths, and the ids that a step looks up in each."""

    name: str
    rows: tuple[int, ...]
    width: int
    ids: int
    zipf: bool = True
    # If the size of a bag is given, ids have the shape [bags, bag], and each bag has a target.
    bag: int | None = None

    def batches(self, count: int = BATCHES) -> list[Batch]:
        """Returns `count` random batches, which are the same in every call."""
        rng = np.random.default_rng(0)
        tables = [self.draw_ids(rng, rows, count) for rows in self.rows]
        shape = (self.ids,) if self.bag is None else (self.ids // self.bag, self.bag)
        return [
            [
                Gradient(
                    ids[i].reshape(shape), rng.standard_normal((shape[0], self.width), np.float32)
                )
                for ids in tables
            ]
            for i in range(count)
        ]

    def draw_ids(self, rng: np.random.Generator, rows: int, count: int = BATCHES) -> np.ndarray:
        """Returns ids for `count` batches. Zipf ranks are shuffled, so hot rows are not adjacent."""
        if not self.zipf:
            return rng.integers(0, rows, (count, self.ids), np.int32)
        cumulative = np.cumsum(np.arange(1, rows + 1) ** -ZIPF_EXPONENT)
        ranks = np.searchsorted(cumulative, rng.random((count, self.ids)) * cumulative[-1])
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


def _pooled(
    name: str, rows: list[int], width: int, bags: int, bag: int, zipf: bool = True
) -> Workload:
    return Workload(name, tuple(rows), width, bags * bag, zipf, bag)


HISTORY = _pooled("history", [1_000_000], 64, 2_048, 20)
POOLED = (
    HISTORY,
    _pooled("long", [1_000_000], 128, 1_024, 80),
    _pooled("text", [2_000_000], 32, 256, 100),
    _pooled("uniform", [1_000_000], 64, 2_048, 20, zipf=False),
    _pooled("single", [1_000_000], 64, 8_192, 1),
    _pooled("many", [100_000] * 26, 32, 2_048, 5),
)
# The sizes of FBGEMM's published GPU benchmark, with its ten tables stacked.
PUBLISHED = _pooled("published", [16_800_000], 128, 2**20, 1)
# A row for each id and its gradient make 100 MB of temporaries.
LARGE_BATCH = _pooled("100,000 single ids", [1_000_000], 128, 100_000, 1)
MILLION_IDS = Workload("a million ids", (2_000_000,), 32, 1_000_000)
SHARDED = _pooled("bags of 30", [1_000_000], 64, 2_048, 30)
STREAM = _pooled("stream", [2_000_000], 64, 4_096, 16)
CAPACITY_SWEEP = tuple(_pooled(f"{n}M rows", [n * 1_000_000], 16, 4_096, 16) for n in (1, 4, 16))
OTHER_SHAPES = (
    _pooled("width 8", [4_000_000], 8, 4_096, 10),
    _pooled("width 48", [1_000_000], 48, 1_024, 30),
    _pooled("width 100", [500_000], 100, 512, 50),
    _pooled("width 256", [200_000], 256, 1_024, 8),
    _pooled("8 tables", [200_000] * 8, 16, 1_024, 3),
    _pooled("small batch", [1_000_000], 64, 128, 10),
    _pooled("10x history", [1_000_000], 64, 20_480, 20),
)


@dataclasses.dataclass(frozen=True)
class Features:
    """Describes tables of one width, each of which is read by one feature.

    Attributes:
        name: The workload's name in reports.
        rows: The number of rows of each table.
        width: The width of every table.
        bags: The batch size.
        sizes: The number of ids in a bag, for each table.
        zipf: Whether ids follow a Zipf law, and not a uniform one.
    """

    name: str
    rows: tuple[int, ...]
    width: int
    bags: int
    sizes: tuple[int, ...]
    zipf: bool = True

    @classmethod
    def of(cls, pooled: Workload) -> "Features":
        """Returns the tables and batch of a pooled workload."""
        assert pooled.bag is not None
        sizes = (pooled.bag,) * len(pooled.rows)
        return cls(
            pooled.name, pooled.rows, pooled.width, pooled.ids // pooled.bag, sizes, pooled.zipf
        )

    def draw_ids(self) -> np.ndarray:
        """Returns a row of flat ids for each batch, table by table."""
        rng = np.random.default_rng(0)
        tables = [
            Workload(self.name, (rows,), self.width, self.bags * size, self.zipf).draw_ids(
                rng, rows
            )
            for rows, size in zip(self.rows, self.sizes, strict=True)
        ]
        return np.concatenate(tables, axis=1)


# The numbers of distinct values of the 26 categorical features in Criteo's Kaggle data, capped.
_CRITEO = tuple(min(rows, 200_000) for rows in (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
))  # fmt: skip
_ONE_HOT = (1,) * 26
# The six largest tables get several ids a bag.
_MULTI_HOT = tuple({2: 3, 3: 5, 11: 8, 15: 10, 20: 15, 23: 20}.get(i, 1) for i in range(26))
MANY_SMALL = (
    Features("Criteo, 512", _CRITEO, 32, 512, _ONE_HOT),
    Features("Criteo, 4096", _CRITEO, 32, 4_096, _ONE_HOT),
    Features("multi-hot, 512", _CRITEO, 32, 512, _MULTI_HOT),
    Features("multi-hot, 4096", _CRITEO, 32, 4_096, _MULTI_HOT),
    Features("8 tables", (50_000,) * 8, 16, 256, (4,) * 8),
    Features("100 tables", (20_000,) * 100, 16, 256, (4,) * 100),
)


def _at_widths(workloads: Iterable[Features], *widths: int) -> tuple[Features, ...]:
    return tuple(
        dataclasses.replace(workload, name=f"{workload.name}, width {width}", width=width)
        for workload, width in zip(workloads, widths, strict=True)
    )


POOLED_ODD_WIDTHS = _at_widths(map(Features.of, POOLED), 72, 100, 40, 48, 56, 20)
MANY_SMALL_ODD_WIDTHS = _at_widths(MANY_SMALL, 40, 20, 24, 36, 12, 20)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Describes `queries` rows of one table, each scored against `scored` rows of another.

    If `ranks` is set, the model is BPR, which has two scored rows. Otherwise it is word2vec.
    """

    width: int
    scored: int
    queries: int = 4_096
    rows: int = 200_000
    ranks: bool = False

    @property
    def name(self) -> str:
        """Returns the workload's name in reports."""
        return f"{'BPR' if self.ranks else f'{self.scored} rows'}, width {self.width}"

    def draw_ids(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each batch's Zipf ids: those of the queries, and those scored against each."""
        ids = Workload(self.name, (self.rows,), self.width, self.queries * (1 + self.scored))
        drawn = ids.draw_ids(np.random.default_rng(0), self.rows).reshape(BATCHES, self.queries, -1)
        return [(batch[:, 0].copy(), batch[:, 1:].copy()) for batch in drawn]


SCORING = tuple(
    Scoring(width, scored)
    for scored, widths in ((2, (64, 100)), (5, (40, 128)), (20, (48, 128)))
    for width in widths
)
RANKING = tuple(Scoring(width, 2, ranks=True) for width in (64, 72))
