"""What dense AdamW does to a row over steps in which it has no gradient, and how to keep track of it.

**A run of skipped steps** acts on every entry of the row alike, so five numbers describe it:

    w += shrink·w − pull · m / (√v + ε·pull/weight)        m *= keep1        v *= keep2

`shrink` is the weight decay. `pull` sums the steps that the fading momentum takes, and `weight` is
the same sum without the fading of √v, which says how large ε has become beside it. Two runs compose
into one, by `SkippedSteps.then`.

**Only the place of ε is approximate.** In each step it counts q times, where q grows as √v fades,
and pull/weight is the mean of q. `_denominator` also allows for how q is spread about that mean. No
record says, so the spread is estimated from the betas, as it would be under a constant rate.

**The history** has a row for each time on a clock of PERIOD steps: the run from then until now.
Every step appends itself to all of them. So a row of the table need only remember when it was last
up to date, its *anchor*, and can look up what it is owed.

**A record** is needed since the clock wraps, and a rare row may wait longer than PERIOD. Each row's
record holds an anchor, and the run that the row was already owed at that time. Every step sweeps a
few rows, in turn: it folds the history since their anchors into their records, and moves the anchors
to the present. All rows are swept every PERIOD / 2 steps, so the clock overtakes none.

**A paused row**, which `freeze_rows` makes, has -1 - anchor in place of its anchor. Its record stands
still, and it is not caught up. When it runs again it is owed what it was owed before.

Changing the record's columns or PERIOD changes a stored format. csrc/exact_rules.h has the kernels.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..._backend import Rule, Slot, where

# Part of the saved state's format. Anchors from PERIOD on belong to rows without weight decay.
PERIOD = 4096
_TINY = float(np.finfo(np.float32).tiny)
# Two-point Gauss-Laguerre quadrature, for a sum over steps that fade as b1 does: the weight of its
# later point, and how far apart the two lie, in mean lives.
_LATE, _APART = (2 - math.sqrt(2)) / 4, 2 * math.sqrt(2)
# Momentum must have faded to _TOLERANCE beside √v before ε overtakes the √v of a gradient of 1.
# Later steps are shaped by ε alone, and no mean and spread describe them. A larger ε than the
# default overtakes it sooner whatever the betas, which is no reason to refuse them.
_TOLERANCE, _USUAL_EPS = 1e-3, 1e-8


class SkippedSteps(NamedTuple):
    """Its methods use operators alone, so the fields may be any framework's arrays."""

    shrink: Any = 0.0  # The product of the decay factors, less 1, which keeps its small digits.
    pull: Any = 0.0
    weight: Any = 0.0
    keep1: Any = 1.0
    keep2: Any = 1.0

    @classmethod
    def of_step(cls, rate: Any, decay: Any, b1: Any, b2: Any, c1: Any, c2: Any) -> "SkippedSteps":
        weight = rate * b1 / c1
        return cls(-rate * decay, weight * (c2 / b2) ** 0.5, weight, b1, b2)

    @classmethod
    def of_columns(cls, array: Any) -> "SkippedSteps":
        return cls(*(array[..., i : i + 1] for i in range(len(cls._fields))))

    def then(self, later: "SkippedSteps") -> "SkippedSteps":
        gain = self.keep1 / (self.keep2 + _TINY) ** 0.5
        return SkippedSteps(
            self.shrink + later.shrink + self.shrink * later.shrink,
            self.pull + (self.pull * later.shrink + gain * later.pull),
            self.weight + (self.weight * later.shrink + self.keep1 * later.weight),
            self.keep1 * later.keep1,
            self.keep2 * later.keep2,
        )


RECORD = (*SkippedSteps(), 0.0)  # A row that is owed nothing, anchored at time 0.


def check_betas(b1: float, b2: float, eps: float = _USUAL_EPS) -> None:
    if not b1**2 < b2:
        raise ValueError(
            f"Exact AdamW needs b1² < b2, but b1 is {b1} and b2 is {b2}: the steps of an absent row "
            "would not die out. Raise b2, lower b1, or use lazy AdamW."
        )
    if eps > 0 and b2 < 1:
        steps = 2 * math.log(min(eps, _USUAL_EPS)) / math.log(b2)
        if steps < PERIOD and (b1**2 / b2) ** (steps / 2) > _TOLERANCE:
            raise ValueError(
                f"Exact AdamW needs b1² < b2 with room to spare, but b1 is {b1} and b2 is {b2}: the "
                "steps of an absent row would die out too slowly to be summed within 1e-3. Make b2 at "
                "least b1^1.4, or use lazy AdamW."
            )


def refuse_slow_fading(run: SkippedSteps, eps: Array) -> SkippedSteps:
    """`check_betas` for betas that are traced, so cannot raise: NaN for the runs that it would refuse."""
    root = jnp.sqrt(run.keep2 + _TINY)
    beyond = (root < jnp.minimum(eps, _USUAL_EPS)) & (run.keep1 > _TOLERANCE * root)
    return run._replace(pull=jnp.where(beyond, jnp.nan, run.pull))


def swept_rows(table_rows: int, clock: Any) -> tuple[Any, int]:
    """The first of the rows whose anchors move at this time, and how many, some past the table."""
    count = -(-table_rows // (PERIOD // 2))
    return clock % (PERIOD // 2) * count, count


def decays(record: Array, period: Array | int) -> Array:
    anchor = record[..., -1:]
    return (anchor < period) & (anchor >= -period)


def restarted(record: Array, clock: Array) -> Array:
    """The record of a new row, which is owed nothing. It decays and is paused if this one does and is."""
    new = _anchored(SkippedSteps(), record, clock, PERIOD)
    return _with_anchor(new, jnp.where(_is_paused(record), record, new)[..., -1:])


@jax.jit
def swept(record: Array, history: Array, clock: Array) -> Array:
    return _sweep(record, record, history=history, clock=clock, period=PERIOD)[1]


@jax.jit
def with_paused(record: Array, paused: ArrayLike, history: Array, clock: Array) -> Array:
    """The record, paused from now on or else running. `paused` broadcasts against its anchor."""
    now = _anchored(SkippedSteps(), record, clock, PERIOD)[..., -1:]
    stopped = jnp.where(_is_paused(record), record[..., -1:], -1 - now)
    return _with_anchor(swept(record, history, clock), where(paused, stopped, now))


def _is_paused(record: Array) -> Array:
    return record[..., -1:] < 0


def _with_anchor(record: Array, anchor: Array) -> Array:
    return jnp.concatenate([record[..., :-1], anchor], axis=-1)


def _owed(record: Array, history: Array) -> SkippedSteps:
    placed = jax.typeof(record).sharding
    sharding = placed if placed.mesh.explicit_axes else None
    anchors = record[..., -1].astype(jnp.int32)
    since_anchor = history.at[anchors].get(mode="clip", out_sharding=sharding)
    return SkippedSteps.of_columns(record).then(SkippedSteps.of_columns(since_anchor))


def _anchored(run: SkippedSteps, record: Array, clock: Array, period: Array | int) -> Array:
    anchor = jnp.where(decays(record, period), clock, clock + period).astype(record.dtype)
    return jnp.concatenate([jnp.full_like(anchor, 0) + x for x in (*run, anchor)], axis=-1)


def _denominator(nu: Array, run: SkippedSteps, latest: SkippedSteps, eps: Array) -> Array:
    """√v + ε·q, averaged over an early and a late q whose mean is the run's. `latest` is one step."""
    usable = (latest.keep1 > 0) & (latest.keep1 < 1) & (latest.keep2 > 0)
    b1, b2 = jnp.where(usable, latest.keep1, 0.5), jnp.where(usable, latest.keep2, 1)
    # How much v fades in a standard deviation of the steps' ages, which is less in a short run.
    cut = jnp.sqrt(jnp.minimum(run.keep1 / b1, 1) + _TINY)
    fading = (1 - b2) / b2 * jnp.sqrt(b1) / (1 - b1) * ((1 - cut) / (1 + cut))
    squares_apart = _APART * fading * (1 + 2 * fading)
    mean = run.pull / jnp.where(run.weight == 0, 1, run.weight)
    apart = squares_apart / (mean + jnp.sqrt(mean * mean + (1 - 2 * _LATE) * squares_apart + _TINY))
    apart = jnp.minimum(apart, 4 * mean)  # Keeps the early q positive.
    early, late = mean - _LATE * apart, mean + (1 - _LATE) * apart
    zero = early * (late / jnp.where(mean == 0, 1, mean))
    # (√v + ε·early)·(√v + ε·late) / (√v + ε·zero), in a form that cannot overflow.
    root, bend = jnp.sqrt(nu), eps * (early - zero) * (eps * (late - zero))
    return root + eps * (early + late - zero) + bend / (root + (eps * zero + _TINY))


def apply_owed(
    _: Array,
    mu: Array,
    nu: Array,
    record: Array,
    *,
    param: Array,
    history: Array,
    eps: Array,
    clock: Array,
    period: Array,
    ahead: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """`ahead` is how far the clock is ahead of the history: by one during a step."""
    run, param = _owed(record, history), param.reshape(mu.shape)
    latest = history.at[((clock - 1 - ahead) % period).astype(jnp.int32)].get(mode="clip")
    root = _denominator(nu, run, SkippedSteps(*latest), eps)
    change = run.shrink * param - run.pull * mu / jnp.where(root == 0, 1, root)
    new = change, run.keep1 * mu, run.keep2 * nu, _anchored(SkippedSteps(), record, clock, period)
    if ahead:  # No step touches a paused row.
        return new
    old: tuple[ArrayLike, ...] = -0.0, mu, nu, record  # Adding -0.0 changes no bit.
    paused = _is_paused(record)
    change, mu, nu, record = (jnp.where(paused, a, b) for a, b in zip(old, new, strict=True))
    return change, mu, nu, record


def _sweep(
    grad: Array, record: Array, *, history: Array, clock: Array, period: Array | int
) -> tuple[Array, Array]:
    folded = _anchored(_owed(record, history), record, clock, period)
    return grad, jnp.where(_is_paused(record), record, folded)


OWED = Slot("owed", per="row", init=np.array(RECORD), width=len(RECORD))
CATCH_UP = Rule(
    apply_owed,
    slots=(Slot("mu"), Slot("nu"), OWED),
    hyper={"eps": 1, "clock": 1, "period": 1, "history": None},
    kernel="catch_up",
    reads_param=True,
    reads_grad=False,
)
SWEEP = Rule(_sweep, (OWED,), {"clock": 1, "period": 1, "history": None}, reads_grad=False)
