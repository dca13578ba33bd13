"""The README's diffs turn its dense programs into sparse ones that take the same first step."""

import numpy as np
import pytest

import jaxsparse

pytest.importorskip("torch")
from benchmarks import readme_steps

ROWS = 2_000


@pytest.mark.parametrize("build", [readme_steps.in_jax, readme_steps.in_torch])
def test_the_changed_program_takes_the_dense_first_step(build):
    contenders = build(ROWS)
    for contender in contenders.values():
        contender.step(0)
    expected = contenders.pop("dense").moved()
    assert expected.any()
    for contender in contenders.values():
        np.testing.assert_allclose(contender.moved(), expected, rtol=1e-4)


def test_the_changed_jax_step_is_sparse_and_in_place():
    names = readme_steps.run(readme_steps.programs("jax", 100_000)[1])
    arguments = (names[name] for name in ("step", "table", "state", "ids"))
    report = jaxsparse.check_step(*arguments)
    assert not report.problems and "sparse gradient, in place" in str(report)
