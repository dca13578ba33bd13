"""Tracks the AdamW steps that a table's rows have skipped, and applies them later in constant time.

Dense AdamW changes a row of a table even in a step where the row's gradient is zero: the weights w
decay, the momentum m goes on moving them, and both moments m and v fade. Doing that for every row
would cost as much as a dense step. `exact_adamw` therefore skips such a row. The skipped steps stay
*pending* until the row is next needed, and are then applied together, which is called
*catching up*.

## Five numbers describe any run of skipped steps

Take m and v as they were before a run of skipped steps. Step t of the run multiplies w by
1 − rate·decay, and adds

    −a · q · m / (√v + ε·q),  with a = rate · B1 / c1 and q = √(c2 / B2).

Here c1 and c2 are Adam's bias corrections in that step, and B1 and B2 are the products of b1 and of b2
over the run up to t. Neither a nor q depends on the row. If the q beside ε is replaced by its mean
over the run, weighted by a, the steps add up to

    w += shrink·w − pull · m / (√v + ε·pull/weight)        m *= keep1        v *= keep2

`SkippedSteps` holds these five numbers and defines each. Two consecutive runs compose into one, by
`SkippedSteps.then`, so a run of any length under any schedule takes the same space.

Replacing the q beside ε is the only approximation, and it matters only where √v is not much larger
than ε. `_denominator` reduces the error by allowing for the spread of q around its mean.

## Each row finds its run in a shared history

Updating a run for every row in every step would again take time in proportion to the table. So all
rows share one *history*. The *clock* counts steps modulo PERIOD, and entry t of the history is the
run from clock time t to the present. Each step appends itself to every entry, and empties the entry
for the new time. A row then only has to remember one clock time, its *anchor*, to look up the steps
since. The history has 2·PERIOD entries, and its second half leaves out weight decay. A row that the
decay mask excludes adds PERIOD to its anchor, and so reads that half.

## Sweeping lets a row wait longer than the history

When the clock wraps around, it reuses the history's entries, but a rare row may wait for more than
PERIOD steps. So each row has a *record* of six numbers: the run that was already pending at its
anchor, and the anchor. The row's pending steps are that run followed by `history[anchor]`.

Each step *sweeps* a few rows, in rotation: it folds `history[anchor]` into their records, and moves
their anchors to the present. Sweeping touches no weights or moments. Every row is swept once in
PERIOD / 2 steps, so no entry of the history is reused while a row still refers to it.

## A paused row collects no steps

`freeze_rows` takes rows out of training by *pausing* their records, which then hold −1 − anchor in
place of the anchor. Sweeping and catching up both leave a paused row alone. When the row is
resumed, it has the same pending steps as when it was paused.

Checkpoints hold records and the history, so PERIOD and the order of the columns must not change.
The C++ form of catching up is in _backend/kernels/csrc/rules/exact.h.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..._backend import Rule, Slot, where

# The number of steps after which the clock wraps around.
PERIOD = 4096
_TINY = float(np.finfo(np.float32).tiny)
# Each step of a run contributes about b1 times as much as the step before it. Two-point
# Gauss-Laguerre quadrature approximates such a sum by an early and a late step. These are the weight
# of the late one, and the distance between the two in units of about 1 / (1 − b1) steps.
_LATE, _APART = (2 - math.sqrt(2)) / 4, 2 * math.sqrt(2)
# Once √v has faded below ε, the size of a step is set by ε alone, and the approximation fails. Starting
# from m = v = 1, m / √v must have faded to _TOLERANCE by then, so that those steps are negligible.
# `check_betas` caps ε at _USUAL_EPS: a larger ε is reached sooner under any betas, which is no reason
# to refuse the betas.
_TOLERANCE, _USUAL_EPS = 1e-3, 1e-8


class SkippedSteps(NamedTuple):
    """Describes what a run of steps with zero gradient does to a row. The defaults are the empty run.

    The methods use only operators, so the fields may be numbers, JAX arrays or torch tensors. The
    module's docstring defines a and q.

    Attributes:
        shrink: The product of the weight decay factors, less 1. Leaving out the 1 keeps the
            precision of a product that is close to 1.
        pull: The sum of a·q over the steps, each term multiplied by the decay factors of later
            steps.
        weight: The same sum of a alone, so that `pull / weight` is the weighted mean of q.
        keep1: The product of b1 over the steps, which is the fraction of m that remains.
        keep2: The product of b2 over the steps, which is the fraction of v that remains.
    """

    shrink: Any = 0.0
    pull: Any = 0.0
    weight: Any = 0.0
    keep1: Any = 1.0
    keep2: Any = 1.0

    @classmethod
    def of_step(cls, rate: Any, decay: Any, b1: Any, b2: Any, c1: Any, c2: Any) -> "SkippedSteps":
        """Returns the run that consists of one step.

        Args:
            rate: The step's learning rate.
            decay: The step's weight decay.
            b1: The decay rate of m.
            b2: The decay rate of v.
            c1: The bias correction of m, which is 1 − b1^t at step t.
            c2: The bias correction of v, which is 1 − b2^t at step t.
        """
        weight = rate * b1 / c1
        return cls(-rate * decay, weight * (c2 / b2) ** 0.5, weight, b1, b2)

    @classmethod
    def of_columns(cls, array: Any) -> "SkippedSteps":
        """Reads runs from the first five columns of `array`. Each field keeps a last axis of size 1."""
        return cls(*(array[..., i : i + 1] for i in range(len(cls._fields))))

    def then(self, later: "SkippedSteps") -> "SkippedSteps":
        """Returns the single run that has the effect of this run followed by `later`."""
        # `later` starts from moments that have already faded, which scales its m / √v by this much.
        gain = self.keep1 / (self.keep2 + _TINY) ** 0.5
        return SkippedSteps(
            self.shrink + later.shrink + self.shrink * later.shrink,
            self.pull + (self.pull * later.shrink + gain * later.pull),
            self.weight + (self.weight * later.shrink + self.keep1 * later.weight),
            self.keep1 * later.keep1,
            self.keep2 * later.keep2,
        )


RECORD = (*SkippedSteps(), 0.0)  # The initial record: no pending steps, anchored at time 0.


def check_betas(b1: float, b2: float, eps: float = _USUAL_EPS) -> None:
    """Checks that skipped steps die out fast enough under these betas to be summed accurately.

    Each skipped step multiplies m / √v by b1 / √b2, so that ratio must be safely below 1.

    Args:
        b1: The decay rate of m.
        b2: The decay rate of v.
        eps: Adam's ε. With 0, only b1² < b2 is checked.

    Raises:
        ValueError: If the steps die out too slowly, or not at all.
    """
    if not b1**2 < b2:
        raise ValueError(
            f"Exact AdamW needs b1² < b2, but b1 is {b1} and b2 is {b2}: the steps of an absent row "
            "would not die out. Raise b2, lower b1, or use lazy AdamW."
        )
    if eps > 0 and b2 < 1:
        # The number of steps in which √v fades from 1 to ε.
        steps = 2 * math.log(min(eps, _USUAL_EPS)) / math.log(b2)
        if steps < PERIOD and (b1**2 / b2) ** (steps / 2) > _TOLERANCE:
            raise ValueError(
                f"Exact AdamW needs b1² < b2 with room to spare, but b1 is {b1} and b2 is {b2}: the "
                "steps of an absent row would die out too slowly to be summed within 1e-3. Make b2 at "
                "least b1^1.4, or use lazy AdamW."
            )


def refuse_slow_fading(run: SkippedSteps, eps: Array) -> SkippedSteps:
    """Returns `run` with a `pull` of NaN where √v has faded to ε while m / √v still matters.

    This stands in for `check_betas` when the betas are traced and no error can be raised. A row
    that catches up with such a run becomes NaN, where it would otherwise be silently inaccurate.
    """
    root = jnp.sqrt(run.keep2 + _TINY)
    beyond = (root < jnp.minimum(eps, _USUAL_EPS)) & (run.keep1 > _TOLERANCE * root)
    return run._replace(pull=jnp.where(beyond, jnp.nan, run.pull))


def swept_rows(table_rows: int, clock: Any) -> tuple[Any, int]:
    """Chooses the block of consecutive rows that a step sweeps.

    Args:
        table_rows: The number of rows in the table.
        clock: The clock time after the step.

    Returns:
        The first row of the block, and the block's size, which does not depend on `clock`. The
        block may lie partly or wholly past the end of the table.
    """
    count = -(-table_rows // (PERIOD // 2))
    return clock % (PERIOD // 2) * count, count


def decays(record: Array, period: Array | int) -> Array:
    """Returns whether each record's row has weight decay, whether or not the row is paused."""
    anchor = record[..., -1:]
    return (anchor < period) & (anchor >= -period)


def restarted(record: Array, clock: Array) -> Array:
    """Returns a record with no pending steps, keeping `record`'s decay and paused flags."""
    new = _anchored(SkippedSteps(), record, clock, PERIOD)
    return _with_anchor(new, jnp.where(_is_paused(record), record, new)[..., -1:])


@jax.jit
def swept(record: Array, history: Array, clock: Array) -> Array:
    """Returns `record` with the steps since its anchor folded in, and anchored at `clock`."""
    return _sweep(record, record, history=history, clock=clock, period=PERIOD)[1]


@jax.jit
def with_paused(record: Array, paused: ArrayLike, history: Array, clock: Array) -> Array:
    """Pauses some records and resumes the others, keeping the steps that are already pending.

    Args:
        record: Records, of shape `[..., 6]`.
        paused: Booleans that broadcast to `[..., 1]`, true for the rows to pause.
        history: The shared history.
        clock: The present clock time.

    Returns:
        The new records.
    """
    now = _anchored(SkippedSteps(), record, clock, PERIOD)[..., -1:]
    stopped = jnp.where(_is_paused(record), record[..., -1:], -1 - now)
    return _with_anchor(swept(record, history, clock), where(paused, stopped, now))


def _is_paused(record: Array) -> Array:
    return record[..., -1:] < 0


def _with_anchor(record: Array, anchor: Array) -> Array:
    return jnp.concatenate([record[..., :-1], anchor], axis=-1)


def _pending(record: Array, history: Array) -> SkippedSteps:
    """Returns all of a row's pending steps: the record's run, then the steps since its anchor."""
    # On a mesh with explicit axes, JAX must be told how to shard the result of a gather.
    placed = jax.typeof(record).sharding
    sharding = placed if placed.mesh.explicit_axes else None
    anchors = record[..., -1].astype(jnp.int32)
    since_anchor = history.at[anchors].get(mode="clip", out_sharding=sharding)
    return SkippedSteps.of_columns(record).then(SkippedSteps.of_columns(since_anchor))


def _anchored(run: SkippedSteps, record: Array, clock: Array, period: Array | int) -> Array:
    """Returns an unpaused record of `run`, which is anchored at `clock` and decays as `record` does."""
    anchor = jnp.where(decays(record, period), clock, clock + period).astype(record.dtype)
    return jnp.concatenate([jnp.full_like(anchor, 0) + x for x in (*run, anchor)], axis=-1)


def _denominator(nu: Array, run: SkippedSteps, latest: SkippedSteps, eps: Array) -> Array:
    """Returns the divisor of `pull · m`, which is a refinement of √v + ε·pull/weight.

    The exact move is a sum of q / (√v + ε·q) over the steps. This function replaces the many values
    of q by two, an early and a late one, whose weighted mean is the run's. A record does not hold
    the spread of q, so the distance between the two is estimated from the betas, as it would be
    under a constant learning rate.

    Args:
        nu: v before the run.
        run: The pending steps.
        latest: The run of the most recent step alone, whose `keep1` and `keep2` are the betas.
        eps: Adam's ε.
    """
    usable = (latest.keep1 > 0) & (latest.keep1 < 1) & (latest.keep2 > 0)
    b1, b2 = jnp.where(usable, latest.keep1, 0.5), jnp.where(usable, latest.keep2, 1)
    # Step t has a weight that falls as b1^t, so t has a geometric distribution, whose standard
    # deviation is √b1 / (1 − b1). A run of n steps cuts that distribution short. The factor with
    # `cut`, which is √(b1^(n − 1)), shrinks the deviation to 0 for one step and spares a long run.
    # q² grows by about (1 − b2) / b2 in each step, and `fading` is its growth over one deviation.
    cut = jnp.sqrt(jnp.minimum(run.keep1 / b1, 1) + _TINY)
    fading = (1 - b2) / b2 * jnp.sqrt(b1) / (1 - b1) * ((1 - cut) / (1 + cut))
    # This is late² − early². The last factor allows for q² growing faster than linearly.
    squares_apart = _APART * fading * (1 + 2 * fading)
    mean = run.pull / jnp.where(run.weight == 0, 1, run.weight)
    # With early and late as defined below, late² − early² is apart·(2·mean + (1 − 2·_LATE)·apart).
    # This is the positive root of that quadratic.
    apart = squares_apart / (mean + jnp.sqrt(mean * mean + (1 - 2 * _LATE) * squares_apart + _TINY))
    apart = jnp.minimum(apart, 4 * mean)  # Keeps the early q positive, since 4·_LATE < 1.
    early, late = mean - _LATE * apart, mean + (1 - _LATE) * apart
    crossed = early * (late / jnp.where(mean == 0, 1, mean))
    # Over a common denominator, the two terms give (√v + ε·early)·(√v + ε·late) / (√v + ε·crossed).
    # That quotient is written out below in a form that cannot overflow.
    root, bend = jnp.sqrt(nu), eps * (early - crossed) * (eps * (late - crossed))
    return root + eps * (early + late - crossed) + bend / (root + (eps * crossed + _TINY))


def apply_pending(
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
    """Catches rows up by applying their pending steps. This is the rule of `CATCH_UP`.

    Args:
        _: The gradient, which every rule takes and this rule ignores.
        mu: The rows' m.
        nu: The rows' v.
        record: The rows' records.
        param: The rows' weights.
        history: The shared history.
        eps: Adam's ε.
        clock: The clock time at which to anchor the new records.
        period: PERIOD.
        ahead: How many steps `clock` is ahead of `history`. It is 1 inside an optimizer step, which
            has advanced the clock but has yet to append itself to the history.

    Returns:
        The change to the weights, the new m and v, and records with no pending steps. Paused rows
        come back unchanged.
    """
    run, param = _pending(record, history), param.reshape(mu.shape)
    latest = history.at[((clock - 1 - ahead) % period).astype(jnp.int32)].get(mode="clip")
    root = _denominator(nu, run, SkippedSteps(*latest), eps)
    change = run.shrink * param - run.pull * mu / jnp.where(root == 0, 1, root)
    new = change, run.keep1 * mu, run.keep2 * nu, _anchored(SkippedSteps(), record, clock, period)
    if ahead:  # `freeze_rows` keeps paused rows out of an optimizer step, so none needs protecting.
        return new
    old: tuple[ArrayLike, ...] = -0.0, mu, nu, record  # Adding -0.0 changes no bit.
    paused = _is_paused(record)
    change, mu, nu, record = (jnp.where(paused, a, b) for a, b in zip(old, new, strict=True))
    return change, mu, nu, record


def _sweep(
    grad: Array, record: Array, *, history: Array, clock: Array, period: Array | int
) -> tuple[Array, Array]:
    """Folds the steps since each unpaused record's anchor into it. `grad` is passed through unused."""
    folded = _anchored(_pending(record, history), record, clock, period)
    return grad, jnp.where(_is_paused(record), record, folded)


# The state array that holds the records. Checkpoints know it by the name "owed".
OWED = Slot("owed", per="row", init=np.array(RECORD), width=len(RECORD))
# A Rule declares a function of a row, which the back ends run on the listed rows of a table. `slots`
# are its state arrays. `hyper` gives how many numbers each hyperparameter has, or None for a matrix.
CATCH_UP = Rule(
    apply_pending,
    slots=(Slot("mu"), Slot("nu"), OWED),
    hyper={"eps": 1, "clock": 1, "period": 1, "history": None},
    kernel="catch_up",
    reads_param=True,
    reads_grad=False,
)
SWEEP = Rule(_sweep, (OWED,), {"clock": 1, "period": 1, "history": None}, reads_grad=False)
