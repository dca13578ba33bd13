import doctest
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxsparse


@pytest.mark.parametrize("name", jaxsparse.__all__)
def test_every_public_name_has_an_example_that_runs(name):
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jaxsparse": jaxsparse}
    public = getattr(jaxsparse, name)
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(public, name, inspect.getmodule(public), names):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0
