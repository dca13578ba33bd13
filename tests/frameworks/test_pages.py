import doctest
import re

import equinox as eqx
import jax.numpy as jnp
import keras
import pytest
from flax import nnx

import jaxsparse
from tests.docs.test_docs import blocks
from tests.helpers import ROOT


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/frameworks/*.md")), ids=lambda x: x.name)
def test_a_model_goes_sparse_by_changing_at_most_three_lines(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, *checks = blocks(page)
    before, changed = re.subn(r"(?m)^( *).*# was: (?:nothing|(.*))$", r"\1\2", program)
    assert 1 <= changed <= 3
    assert not re.search(r"(?m)^(?!import).*sparse", before)
    exec(compile(before, page.name, "exec"), {"__name__": "__main__"})
    exec(compile("\n".join([program, *checks]), page.name, "exec"), {"__name__": "__main__"})


def test_faiss_finds_the_best_row_of_a_trained_table():
    training, *others = blocks(ROOT / "docs" / "long-runs.md")
    (retrieval,) = (block for block in others if "import faiss" in block)
    exec(compile(training + retrieval, "long-runs.md", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("module", [jaxsparse.nnx, jaxsparse.equinox, jaxsparse.keras])
def test_every_public_name_has_an_example_that_runs(module):
    names = {"jnp": jnp, "jaxsparse": jaxsparse, "nnx": nnx, "eqx": eqx, "keras": keras}
    results = doctest.testmod(module, globs=names)
    assert results.failed == 0
    assert all(">>>" in getattr(module, name).__doc__ for name in module.__all__)
