"""The numbers that Python and job.h agree on."""

from typing import Any

from ..rule import Step

VERSION = 2
HANDLER = "jaxsparse_step"
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

_ADAM = ("b1", "b2", "eps", "eps_root")
_CLOCK = ("eps", "clock", "period")
SCALARS = 14
# Every rule that has a kernel, in the order of RuleId, with the order of its hyperparameters.
TWINS = {
    "identity": (),
    "momentum": ("decay",),
    "nesterov_momentum": ("decay",),
    "adam": (*_ADAM, "corrections"),
    "nesterov_adam": (*_ADAM, "corrections"),
    "per_row_adam": _ADAM,
    "per_row_nesterov_adam": _ADAM,
    "adagrad": ("eps",),
    "adagrad_eps_outside": ("eps",),
    "rowwise_adagrad": ("eps",),
    "partial_rowwise_adam": ("b1", "b2", "eps", "corrections"),
    "ftrl": ("rate", "l1", "l2", "beta"),
    "catch_up": _CLOCK,
    "exact_adamw": (*_CLOCK, "b1", "b2", "corrections", "rate", "weight_decay"),
}
RULE_IDS = {name: number for number, name in enumerate(TWINS)}


class Flag:
    SUMMED = 1
    ZERO_PADDING = 2
    NEGATE = 4
    L2 = 8
    DECAY = 16
    ADD_TO_PARAM = 32
    ASSIGN_PARAM = 64
    STOCHASTIC = 128
    RULE_READS_PARAM = 256


def flags_of(step: Step) -> int:
    return (
        step.negate * Flag.NEGATE
        | (step.l2 is not None) * Flag.L2
        | (step.decay is not None) * Flag.DECAY
        | step.rule.reads_param * Flag.RULE_READS_PARAM
    )


def scalars_of(step: Step) -> list[Any]:
    """The members of Scalars, in order."""
    scalars = [
        1.0 if step.scale is None else step.scale,
        0.0 if step.decay is None else step.decay,
        0.0 if step.l2 is None else step.l2,
    ]
    for name in TWINS[step.rule.name]:
        value = step.hyper[name]
        scalars += value if isinstance(value, tuple) else [value]
    return scalars
