"""Checks the kernels' scratch memory, and that `keep_memory` keeps XLA's temporaries mapped."""

import ctypes
import json
import platform
import sys

import pytest

from jaxsparse import keep_memory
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


FAULTS = """
import ctypes, json, resource, sys, warnings
import jax, jax.numpy as jnp, jaxsparse
from jaxsparse import keep_memory

ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE, since a huge page is a single fault.

def keep():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [keep_memory(), [str(warning.message) for warning in caught]]

def count_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    jax.block_until_ready(compiled(x))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

first = keep() if sys.argv[1] == "early" else None
step, x = jax.jit(lambda x: (x[:, None] * x) @ x), jnp.ones(5120)
compiled = step.lower(x).compile()
assert compiled.memory_analysis().temp_size_in_bytes >= 100 * 2**20
counts = [count_faults() for _ in range(30 if first else 5)]  # A kept heap grows at first.
faults = sorted(counts[-5:])[2]
print(json.dumps([first, faults, jaxsparse.check_step(step, x).hints, keep()]))
"""
on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")


@on_glibc
def test_keep_memory_stops_the_page_faults_and_may_be_called_again():
    first, faults, hints, again = json.loads(run_python("-c", FAULTS, "early", JAX_PLATFORMS="cpu"))
    assert first == again == [True, []]
    assert faults < 500
    assert hints == []


@on_glibc
def test_temporaries_are_otherwise_faulted_in_and_a_late_call_warns():
    _, faults, (hint,), late = json.loads(run_python("-c", FAULTS, "late", JAX_PLATFORMS="cpu"))
    # 100 MB is 1,600 of the largest pages that Linux uses, and 25,600 of 4 KB.
    assert faults > 1500
    assert "jaxsparse.keep_memory()" in hint
    kept, (warning,) = late
    assert not kept
    assert "called too late" in warning


def test_keep_memory_leaves_other_c_libraries_alone(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.delattr(ctypes, "CDLL")
    assert keep_memory() is False
