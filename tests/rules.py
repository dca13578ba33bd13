"""Lists every lazy rule once, for all tests that hold for each of them.

A new entry is checked against its float64 reference on the kernels and on XLA, against XLA on every
instruction set, and together with the functions that reset, freeze and grow a table's rows.
"""

from typing import NamedTuple

import optax

import jaxsparse
from tests.optim import reference


class Rule(NamedTuple):
    """Holds an optimizer and what the tests expect of it.

    Attributes:
        tx: The optimizer.
        reference: The same rule in float64 NumPy, for `reference.run_lazily`. Every entry of `RULES`
            has one.
        kernel: The name of the rule's C++ kernel, or None if it has none.
    """

    tx: optax.GradientTransformation
    reference: tuple | None
    kernel: str | None


ADAM = {"b1": 0.8, "b2": 0.95, "eps": 1e-3, "eps_root": 1e-4}
DECAYED = {**ADAM, "weight_decay": 0.3, "nesterov": True}
RULES = {
    "adam": Rule(jaxsparse.adam(0.1), reference.adam(0.1), "adam"),
    "nadamw": Rule(
        jaxsparse.adamw(0.1, **DECAYED), reference.adam(0.1, **DECAYED), "nesterov_adam"
    ),
    "per_row_adam": Rule(
        jaxsparse.adam(0.1, **ADAM, per_row_count=True),
        reference.adam(0.1, **ADAM, per_row_count=True),
        "per_row_adam",
    ),
    "per_row_nadamw": Rule(
        jaxsparse.adamw(0.1, **DECAYED, per_row_count=True),
        reference.adam(0.1, **DECAYED, per_row_count=True),
        "per_row_nesterov_adam",
    ),
    "adagrad": Rule(jaxsparse.adagrad(0.1, eps=0.01), reference.adagrad(0.1, eps=0.01), "adagrad"),
    "torch_adagrad": Rule(
        jaxsparse.adagrad(0.1, 0.0, 0.01, eps_in_sqrt=False),
        reference.adagrad(0.1, 0.0, 0.01, eps_in_sqrt=False),
        "adagrad_eps_outside",
    ),
    "sgd": Rule(jaxsparse.sgd(0.1), reference.sgd(0.1), "identity"),
    "momentum": Rule(jaxsparse.sgd(0.1, 0.9), reference.sgd(0.1, 0.9), "momentum"),
    "nesterov": Rule(
        jaxsparse.sgd(0.1, 0.9, True), reference.sgd(0.1, 0.9, True), "nesterov_momentum"
    ),
    "rowwise_adagrad": Rule(
        jaxsparse.rowwise_adagrad(0.1, initial_accumulator_value=0.2, eps=0.01),
        reference.rowwise_adagrad(0.1, 0.2, 0.01),
        "rowwise_adagrad",
    ),
    "partial_rowwise_adam": Rule(
        jaxsparse.partial_rowwise_adam(0.1, 0.8, 0.95, 1e-3, weight_decay=0.3),
        reference.partial_rowwise_adam(0.1, b1=0.8, b2=0.95, eps=1e-3, weight_decay=0.3),
        "partial_rowwise_adam",
    ),
    "rowwise_rmsprop": Rule(
        jaxsparse.rowwise_rmsprop(0.1, 0.95, 1e-3, weight_decay=0.3),
        reference.rowwise_rmsprop(0.1, 0.95, 1e-3, 0.3),
        "rowwise_rmsprop",
    ),
    "ftrl": Rule(
        jaxsparse.ftrl(0.1, l1=0.5, l2=0.2, beta=0.3),
        reference.ftrl(0.1, 0.5, 0.2, 0.3),
        "ftrl",
    ),
}
# One rule for each kind of state: none, a count for each row beside full moments, and a moment that
# a row's entries share. These stand for the others in code that treats all rules alike.
KINDS_OF_STATE = ["sgd", "per_row_nadamw", "partial_rowwise_adam"]

# Exact AdamW is not lazy: rows that a batch leaves out move too, once they are caught up.
EXACT_ADAMW = Rule(jaxsparse.exact_adamw(0.1, eps=1e-3, weight_decay=0.1), None, "exact_adamw")
# The rules as the kernels are compared with XLA, where two keep their state in half precision.
KERNEL_RULES = {
    **{name: rule for name, rule in RULES.items() if rule.kernel},
    "adam": Rule(jaxsparse.adam(0.1, eps=1e-3, mu_dtype="bfloat16"), None, "adam"),
    "nesterov": Rule(jaxsparse.sgd(0.1, 0.9, True, "float16"), None, "nesterov_momentum"),
    "exact": EXACT_ADAMW,
}
