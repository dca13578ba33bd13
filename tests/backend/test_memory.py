"""Checks the kernels' scratch memory."""

import sys

import pytest

from tests.helpers import run_python

SCRIPT = """
import resource, jax, jax.numpy as jnp, numpy as np, jaxsparse

def megabytes(field):
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize() / 2**20

table, count = jnp.zeros(10**6), 10_000_000
add = jax.jit(lambda t, i, v: jaxsparse.apply_updates(t, jaxsparse.SparseRows(i, v, t.shape)))
ids, values = jnp.array(np.random.default_rng(0).integers(0, 10**6, count, np.int32)), jnp.ones(count)
jax.block_until_ready(add(table, ids[:20_000], values[:20_000]))
compiled, limits = add.lower(table, ids, values).compile(), resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (int(megabytes(0) + 40) << 20, limits[1]))
try:
    jax.block_until_ready(compiled(table, ids, values))
except jax.errors.JaxRuntimeError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
before = megabytes(1)
print(int(np.asarray(compiled(table, ids, values)).sum(dtype=float)), int(megabytes(1) - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_failed_allocation_raises_and_large_scratch_is_given_back(native):
    error, numbers = run_python("-c", SCRIPT, JAX_PLATFORMS="cpu").splitlines()
    total, kept = map(int, numbers.split())
    assert "no memory to sort the ids in" in error
    assert total == 10_000_000
    assert kept < 70  # The sort itself takes 250 MB.
