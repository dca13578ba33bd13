"""Checks that loading the kernels fails if a rule's declaration disagrees with its kernel."""

import dataclasses

import jax.numpy as jnp
import pytest

import jaxsparse
from jaxsparse._backend import Slot, kernels, rule
from jaxsparse._optim.adam import ADAM
from jaxsparse._optim.rowwise_adagrad import ROWWISE_ADAGRAD

pytestmark = pytest.mark.usefixtures("native")
MISMATCHES = {
    "renamed": (ADAM, {"kernel": "adamant"}, "'adamant', which rules/list.h lacks"),
    "unclaimed": (ADAM, {"kernel": None}, "no rule declares the kernel 'adam'"),
    "claimed twice": (ADAM, {"kernel": "identity"}, "several rules declare the kernel 'identity'"),
    "reordered": (ADAM, {"hyper": dict(reversed(ADAM.hyper.items()))}, "but its rule is"),
    "resized": (ADAM, {"hyper": {**ADAM.hyper, "b1": 1}}, "hyper b1 b1 b2.*hyper b1 b2"),
    "a state array less": (ADAM, {"slots": ADAM.slots[:1]}, "state entry entry;.*state entry;"),
    "per entry": (ROWWISE_ADAGRAD, {"slots": (Slot("a"),)}, "state row;.*state entry;"),
    "a count": (ROWWISE_ADAGRAD, {"slots": (Slot("a", "row", 0, jnp.int32),)}, "row:int32"),
    "parameter": (ADAM, {"reads_param": True}, "reads grad;.*reads grad param;"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_fails_on_loading(name, monkeypatch):
    original, changes, message = MISMATCHES[name]
    others = [x for x in rule.RULES_WITH_KERNELS if x is not original]
    for module in (rule, kernels):
        monkeypatch.setattr(module, "RULES_WITH_KERNELS", others)
    dataclasses.replace(original, **changes)
    kernels._check_rules.cache_clear()
    with pytest.raises(RuntimeError, match=message):
        jaxsparse.cpu_backend()
