"""Checks that tensors of any dtype, layout, strides, offset and class match torch or are refused.

Each case is generated from its number alone, so a failure can be repeated.
"""

import math
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import jaxsparse
import jaxsparse_torch as ours
from tests.helpers import EXAMPLES

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::UserWarning")]
ATTEMPTS = 30 * EXAMPLES
REFUSALS = TypeError, ValueError, RuntimeError
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ODD_DTYPES = torch.complex64, torch.float8_e5m2, torch.float8_e4m3fn, torch.int8, torch.int32
FAULTS = "freed", "short", "expanded", "negated", "zero", "inference"
MARGIN = 64


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, like DTensor."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.wrapped = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.wrapped, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


class Placed:
    """Holds `values` in memory of a generated form, between margins that nothing may write to."""

    def __init__(self, rng, values, subclass=None, faults=FAULTS):
        self.fault = rng.choice(faults) if rng.random() < 0.12 else None
        if self.fault is None and subclass is Wrapper and rng.random() < 0.5:
            self.fault = "wrapper"
        order, gap = list(range(values.dim())), 1
        if rng.random() < 0.12:
            rng.shuffle(order)
            gap = rng.choice([1, 2])
        strides, span = [0] * values.dim(), gap
        for axis in reversed(order):
            strides[axis], span = span, span * max(values.shape[axis], 1)
        if self.fault == "expanded" and values.numel():
            strides[0], values = 0, values[:1].expand_as(values)
        if self.fault == "zero":
            values = torch.zeros_like(values)
        if self.fault == "negated" and values.dtype not in TOLERANCES:
            self.fault = None
        self.values, offset = values.clone(), MARGIN + rng.choice([0, 0, 1, 3])
        with torch.inference_mode(self.fault == "inference"):
            self.memory = torch.full((offset + span + MARGIN,), 7.0).to(values.dtype)
            self.tensor = self.memory.as_strided(values.shape, strides, offset)
            rows = slice(1 if self.fault == "expanded" else None)
            self.tensor[rows] = -values[rows] if self.fault == "negated" else values[rows]
        self.outside = torch.ones(len(self.memory), dtype=torch.bool)
        self.outside.as_strided(values.shape, strides, offset).fill_(False)
        if self.fault == "negated":
            self.tensor = torch._neg_view(self.tensor)
        elif self.fault == "zero":
            self.tensor = torch._efficientzerotensor(values.shape, dtype=values.dtype)
        elif self.fault == "wrapper":
            self.tensor = Wrapper(self.tensor)
        elif self.fault is None and subclass is Tagged and rng.random() < 0.5:
            self.tensor = self.tensor.as_subclass(Tagged)

    def release(self):
        """Frees the memory if that is the fault. Call it last, since torch cannot build on it."""
        if self.fault in ("freed", "short"):
            kept = 0 if self.fault == "freed" else MARGIN * self.memory.itemsize
            self.memory.untyped_storage().resize_(kept)

    def read(self):
        """Returns the present values, or None if they are gone."""
        if self.fault in ("freed", "short"):
            return None
        seven = widened(torch.tensor(7.0).to(self.memory.dtype))
        assert (widened(self.memory)[self.outside] == seven).all(), "a write missed the tensor"
        tensor = self.tensor.wrapped if self.fault == "wrapper" else self.tensor
        return widened(tensor.detach().as_subclass(torch.Tensor))


def widened(tensor):
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return torch.zeros(tensor.shape, dtype=dtype) + tensor.to(dtype)


def numbers(rng, shape, dtype):
    """Returns values that are exact in half precision, and positive so that no sum is near zero."""
    quarters = [rng.randint(4, 12) / 4 for _ in range(math.prod(shape))]
    return torch.tensor(quarters).reshape(shape).to(dtype)


def draw_dtype(rng):
    return rng.choice(ODD_DTYPES if rng.random() < 0.12 else list(TOLERANCES))


def draw_subclass(rng):
    """Returns one subclass or None for a whole case, since torch fails on some mixtures of them."""
    return rng.choice([None] * 8 + [Tagged, Wrapper])


def draw_gradient(rng, shape, dtype, subclass):
    """Returns a gradient, its dense equivalent, and the pieces of memory that it is made of."""
    layout = rng.choice(["coo"] * 6 + ["dense"] * 2 + ["csr"])
    if layout == "csr" and len(shape) == 2 and dtype in TOLERANCES:
        dense = numbers(rng, shape, dtype)
        return dense.to_sparse_csr(), widened(dense), []
    if layout == "dense":
        dense = Placed(rng, numbers(rng, shape, dtype), subclass)
        return dense.tensor, widened(dense.values), [dense]
    k, nnz = rng.randint(1, len(shape)), rng.choice([0, 1, 3, 20])
    drawn = [[rng.randrange(size) for _ in range(nnz)] for size in shape[:k]]
    ids = Placed(rng, torch.tensor(drawn, dtype=torch.int64), faults=("freed", "short"))
    values = Placed(
        rng, numbers(rng, (nnz, *shape[k:]), dtype), faults=("freed", "expanded", "negated")
    )
    grad = torch.sparse_coo_tensor(
        ids.tensor, values.tensor, shape, is_coalesced=rng.random() < 0.2, check_invariants=False
    )
    dense = widened(torch.zeros(shape, dtype=dtype))
    return grad, dense.index_put_(tuple(ids.values), widened(values.values), True), [ids, values]


def optax_sgd(params, lr):
    return ours.OptaxOptimizer(params, jaxsparse.sgd, learning_rate=lr)


# In these first steps, torch's dense optimizer leaves an entry without a gradient alone.
OPTIMIZERS = [
    *[(ours.SGD, torch.optim.SGD)] * 8,
    *[(ours.Adagrad, torch.optim.Adagrad)] * 8,
    *[(ours.Adam, torch.optim.Adam)] * 8,
    (optax_sgd, torch.optim.SGD),
]


def try_a_step(rng):
    """Checks one generated step, and returns whether it was taken rather than refused."""
    shape, dtype = rng.choice([(7,), (6, 17), (6, 17), (1, 1), (3, 2, 5)]), draw_dtype(rng)
    build, oracle = rng.choice(OPTIMIZERS)
    subclass = draw_subclass(rng)
    weights = Placed(rng, numbers(rng, shape, dtype), subclass)
    grad, dense_grad, pieces = draw_gradient(rng, shape, dtype, subclass)
    param, expected = weights.tensor, nn.Parameter(widened(weights.values))
    expected.grad, reference = dense_grad, oracle([expected], lr=0.5)
    pieces.append(weights)
    try:
        param.grad = grad
        optimizer = build([param], lr=0.5)
        if build is ours.Adagrad:
            state_dtype = optimizer.state[param]["sum"].dtype
            pieces.append(state := Placed(rng, numbers(rng, shape, state_dtype), subclass))
            optimizer.state[param]["sum"] = state.tensor
            reference.state[expected]["sum"] = widened(state.values)
        for piece in pieces:
            piece.release()
        optimizer.step()
    except REFUSALS:
        usable = dtype in TOLERANCES and grad.layout != torch.sparse_csr
        assert not usable or any(piece.fault for piece in pieces), "plain tensors were refused"
        for piece in pieces:
            assert piece.read() is None or torch.equal(piece.read(), widened(piece.values))
        return False
    reference.step()
    tolerance = TOLERANCES.get(dtype, 1e-4)
    torch.testing.assert_close(weights.read(), expected.detach(), rtol=tolerance, atol=tolerance)
    for piece in pieces:
        piece.read()
    return True


def try_crossing(rng):
    shape, dtype = rng.choice([(7,), (6, 17)]), draw_dtype(rng)
    source = Placed(rng, numbers(rng, shape, dtype), draw_subclass(rng))
    source.release()
    try:
        crossed = ours.to_torch(ours.to_jax(source.tensor))
    except REFUSALS:
        assert source.fault or dtype == torch.float64, "a plain tensor was refused"
        return False
    assert torch.equal(widened(crossed), widened(source.values))
    return True


@pytest.mark.parametrize("attempt", [try_a_step, try_crossing])
def test_each_matches_torch_or_is_refused(attempt):
    accepted = 0
    for number in range(ATTEMPTS):
        try:
            accepted += attempt(random.Random(number))
        except Exception as error:
            error.add_note(f"To repeat it: {attempt.__name__}(random.Random({number}))")
            raise
    assert ATTEMPTS / 2 < accepted < ATTEMPTS
