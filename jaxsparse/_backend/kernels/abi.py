"""Defines the numbers and names on which Python and the C++ in csrc/ must agree."""

import typing
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax.typing import ArrayLike

from ..job import Job, Output
from ..rule import Rule, Slot, Step

VERSION = 7  # Must equal the version in csrc/bindings/library.cc.
STEP, SUM_BAGS, DOT_ROWS, OVERWRITE, FIND, INSERT = HANDLERS = tuple(
    f"jaxsparse_{name}" for name in ("step", "sum_bags", "dot_rows", "overwrite", "find", "insert")
)
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

# These mirror csrc/base/job.h.
OUTPUTS = typing.get_args(Output)
MAX_STATES, MAX_SCALARS = 3, 16
_SUMMED, _NEGATE, _L2, _DECAY, _STOCHASTIC = 1, 2, 4, 8, 16


def flags_of(job: Job) -> int:
    """Returns a job's options as the bit mask that the kernels read."""
    return job.grad.summed * _SUMMED | flags_of_step(job.step, stochastic=job.seed is not None)


def flags_of_step(step: Step, *, stochastic: bool) -> int:
    """Returns the bits of `flags_of` that do not depend on the gradient."""
    return (
        step.negate * _NEGATE
        | (step.l2 is not None) * _L2
        | (step.decay is not None) * _DECAY
        | stochastic * _STOCHASTIC
    )


def scalars_of(step: Step) -> list[ArrayLike]:
    """Returns a step's numbers in the order of `Scalars` in csrc/base/job.h."""
    scalars = [
        1.0 if step.scale is None else step.scale,
        0.0 if step.decay is None else step.decay,
        0.0 if step.l2 is None else step.l2,
    ]
    for name, size in step.rule.hyper.items():
        if size is not None:
            value = step.hyper[name]
            numbers = value if isinstance(value, tuple) else (value,)
            if len(numbers) != size:
                raise ValueError(f"The rule declares {size} numbers for {name}, but got {value}.")
            scalars += numbers
    return scalars


def signature_of(rule: Rule) -> str:
    """Returns the text that `SignatureOf` in csrc/step/rule_pass.cc gives for a matching kernel."""

    def holds(slot: Slot) -> str:
        counts = slot.dtype is not None and jnp.issubdtype(slot.dtype, jnp.integer)
        dtype = f":{jnp.dtype(slot.dtype)}" if counts else ""
        return f" {slot.per}{dtype}" + (f"[{slot.width}]" if slot.width else "")

    reads = " grad" * rule.reads_grad + " param" * rule.reads_param
    hyper = (f" {name}[]" if n is None else f" {name}" * n for name, n in rule.hyper.items())
    return f"reads{reads}; state{''.join(map(holds, rule.slots))}; hyper{''.join(hyper)}"


def mismatches(rules: Sequence[Rule], kernels: Mapping[str, str]) -> list[str]:
    """Lists how the rules differ from the kernels, given each kernel's signature by name."""
    names = [rule.kernel for rule in rules]
    found = [f"no rule declares the kernel {name!r}" for name in kernels if name not in names]
    for rule in rules:
        name, declared = str(rule.kernel), signature_of(rule)
        if names.count(name) > 1:
            found.append(f"several rules declare the kernel {name!r}")
        elif name not in kernels:
            found.append(f"a rule declares the kernel {name!r}, which rules/list.h lacks")
        elif kernels[name] != declared:
            found.append(f"the kernel {name!r} is ({kernels[name]}), but its rule is ({declared})")
    return list(dict.fromkeys(found))
