"""Compares torch's own clipping, once it is enabled for sparse gradients, with dense clipping."""

import math

import pytest
import torch
from torch.nn import utils

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_close, coo, random_gradient, table


def sparse_and_dense():
    ours.enable_sparse_clipping()
    sparse, dense = ([table(), table(3, 2), table(4)] for _ in range(2))
    grads = random_gradient(0, sparse[0], 6), random_gradient(1, sparse[1], 40, 2), torch.ones(4)
    for a, b, grad in zip(sparse, dense, grads, strict=True):
        a.grad, b.grad = grad, grad.to_dense().clone()
    return sparse, dense


def assert_gradients_agree(sparse, dense):
    assert sparse[0].grad.is_sparse
    for a, b in zip(sparse, dense, strict=True):
        assert_close(a.grad.to_dense(), b.grad)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("order", [1, 2, math.inf, -math.inf])
def test_by_norm(backend, order, foreach):
    both = sparse_and_dense()
    assert_close(*(utils.clip_grad_norm_(params, 0.5, order, foreach=foreach) for params in both))
    assert_gradients_agree(*both)


@pytest.mark.parametrize("foreach", [None, False])
def test_by_value(foreach):
    for params in (both := sparse_and_dense()):
        utils.clip_grad_value_(params, 0.5, foreach)
    assert_gradients_agree(*both)


def test_with_a_given_norm():
    for module, params in zip((ours, utils), both := sparse_and_dense(), strict=True):
        module.clip_grads_with_norm_(params, 1.0, torch.tensor(4.0))
    assert_gradients_agree(*both)


def test_half_precision_is_summed_in_float32_and_no_rows_have_no_norm():
    ours.enable_sparse_clipping()
    param = table(5, 1, dtype=torch.bfloat16)
    assert torch.linalg.vector_norm(coo([1] * 1000, 1.0, param)) == 1000
    assert torch.linalg.vector_norm(coo([], 1.0, param), math.inf) == 0


def test_what_would_be_wrong_is_refused():
    grad = sparse_and_dense()[0][0].grad
    with pytest.raises(NotImplementedError, match="to_dense"):
        torch.linalg.vector_norm(grad, dim=1)
    with pytest.raises(ValueError, match="zeros"):
        grad.clamp_(1, 2)
