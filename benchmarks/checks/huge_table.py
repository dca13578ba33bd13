"""Checks the last rows of a table with more than 2^31 elements. It needs 10 GB, so CI leaves it out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxsparse
import jaxsparse_torch

from ..jax_steps import backend

ROWS, WIDTH = 2**25 + 1000, 64
IDS = np.array([ROWS - 1, ROWS - 3, ROWS - 1])
# Row-wise Adagrad's first step moves a row of equal gradients by the rate.
EXPECTED = np.repeat([[0], [-0.5], [0], [-0.5]], WIDTH, axis=1)


def in_jax(table: jax.Array) -> jax.Array:
    tx = jaxsparse.rowwise_adagrad(0.5)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table: jax.Array, state: Any, ids: np.ndarray) -> Any:
        updates, state = tx.update(jaxsparse.grad(lambda t: t[ids].sum())(table), state, table)
        return jaxsparse.apply_updates(table, updates), state

    return step(table, tx.init(table), IDS)[0]


def in_torch(table: torch.Tensor) -> torch.Tensor:
    optimizer = jaxsparse_torch.RowWiseAdagrad([table], lr=0.5)
    torch.nn.functional.embedding(torch.tensor(IDS), table, sparse=True).sum().backward()
    optimizer.step()
    return table.detach()


def check(name: str, table: Any) -> None:
    np.testing.assert_allclose(table[-4:], EXPECTED, atol=1e-6)
    np.testing.assert_array_equal(table[:2000], 0)  # A 32-bit offset would wrap onto these rows.
    print(f"{name}: the last rows of {ROWS * WIDTH:,} elements are right")


def main() -> None:
    for name in ("native", "xla"):
        with backend(name):
            check(name, in_jax(jnp.zeros((ROWS, WIDTH))))
    check(
        "bridge", in_torch(torch.from_numpy(np.zeros((ROWS, WIDTH), np.float32)).requires_grad_())
    )


if __name__ == "__main__":
    main()
