"""Checks that whatever reads or changes a fused table's `.grad` has the effect that it has in torch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_equal
from tests.bridge.layers import (
    Oracle,
    backward,
    batch,
    fused,
    loss_of,
    penalty,
    weights_of,
)

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("native")]
close = torch.testing.assert_close


def accumulating(model, optimizer):
    backward(model, 1), backward(model, 2)


def looking_up_twice(model, optimizer):
    loss_of(model(*batch(model, 1)) * model(*batch(model, 2))).backward()


def clearing(clear):
    def script(model, optimizer):
        backward(model, 1), clear(model, optimizer), backward(model, 2)

    return script


def dropping(clear):
    def script(model, optimizer):
        backward(model, 1), clear(model, optimizer)

    return script


def each_grad(change):
    return lambda model, _: [change(param) for param in model.parameters()]


def with_a_dense_gradient(model, optimizer):
    (loss_of(model(*batch(model))) + penalty(model)).backward()


def dense_then_sparse(model, optimizer):
    penalty(model).backward(), backward(model)


def cleared_then_dense(model, optimizer):
    backward(model), model.zero_grad(), penalty(model).backward()


def with_another_sparse_gradient(model, optimizer):
    backward(model, 1)
    table = model.embedding_bags["item"].weight
    nn.functional.embedding(torch.tensor([3, 3]), table, sparse=True).sum().backward()
    backward(model, 2)


def asking_for_gradients(model, optimizer):
    found = torch.autograd.grad(loss_of(model(*batch(model))), list(model.parameters()))
    assert all(param.grad is None for param in model.parameters())
    for param, grad in zip(model.parameters(), found, strict=True):
        param.grad = 2 * grad


def for_one_table(model, optimizer):
    loss_of(model(*batch(model))).backward(inputs=[model.embedding_bags["tag"].weight])


def refilling(model, optimizer):
    ids, offsets = batch(model)
    slope = torch.ones(6, 59)
    model(ids.clone() if isinstance(model, Oracle) else ids, offsets).backward(slope)
    ids.fill_(2**40), offsets.fill_(-1), slope.fill_(7)


def refilling_a_view(model, optimizer):
    slope = torch.ones(6, 60)
    torch.cat([model(*batch(model)), torch.ones(6, 1)], 1).backward(slope)
    slope.fill_(7)


def reusing_a_buffer(model, optimizer):
    buffer = torch.empty(6, 59)
    for seed in range(2):
        pooled = model(*batch(model, seed))
        pooled.register_hook(lambda grad: buffer.copy_(grad))
        (loss_of(pooled) * (seed + 2)).backward()
        for param in model.parameters() if isinstance(model, Oracle) else ():
            param.grad = param.grad.clone()


def freezing_before_backward(model, optimizer):
    table, loss = model.embedding_bags["tag"].weight, loss_of(model(*batch(model)))
    table.requires_grad_(False), loss.backward(), table.requires_grad_(True)


def clipping(clip):
    def script(model, optimizer):
        backward(model, 1)
        if isinstance(model, Oracle):
            for param in model.parameters():
                param.grad = param.grad.to_dense()
        ours.enable_sparse_clipping()
        clip(model.parameters(), 0.5)
        backward(model, 2)

    return script


def keeping_the_gradient(model, optimizer):
    backward(model, 1)
    kept = [param.grad for param in model.parameters()]
    optimizer.zero_grad(), backward(model, 2)
    for param, grad in zip(model.parameters(), kept, strict=True):
        param.grad += 3 * grad


def hooking(model, optimizer):
    with model.embedding_bags["item"].weight.register_hook(lambda grad: grad * 0.25):
        backward(model)


def checkpointing(reentrant):
    def script(model, optimizer):
        scale = torch.ones((), requires_grad=True)
        forward = lambda x: model(*batch(model)).square() * x  # noqa: E731
        loss_of(checkpoint(forward, scale, use_reentrant=reentrant)).backward()

    return script


CLEARS = {
    "optimizer": lambda _, optimizer: optimizer.zero_grad(),
    "optimizer, to zeros": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "model": lambda model, _: model.zero_grad(),
    "model, to zeros": lambda model, _: model.zero_grad(set_to_none=False),
    "by hand": each_grad(lambda param: setattr(param, "grad", None)),
    "foreach": lambda model, _: torch._foreach_zero_([p.grad for p in model.parameters()]),
}
SCRIPTS = {
    **{f.__name__: f for f in (
        accumulating, looking_up_twice, with_a_dense_gradient, dense_then_sparse, cleared_then_dense,
        with_another_sparse_gradient, asking_for_gradients, for_one_table, refilling,
        refilling_a_view, keeping_the_gradient, hooking, reusing_a_buffer, freezing_before_backward,
    )},
    **{f"clearing, {name}": clearing(clear) for name, clear in CLEARS.items()},
    **{f"dropping, {name}": dropping(clear) for name, clear in CLEARS.items()},
    "scaling by hand": dropping(each_grad(lambda param: param.grad.mul_(0.5))),
    "copying": dropping(each_grad(lambda p: setattr(p, "grad", pickle.loads(pickle.dumps(p.grad))))),
    "deep copy": dropping(each_grad(lambda p: setattr(p, "grad", 2 * copy.deepcopy(p.grad)))),
    "setting data": dropping(each_grad(lambda p: setattr(p.grad, "data", p.grad.data * 0.5))),
    "our norm": clipping(ours.clip_grad_norm_),
    "our value": clipping(ours.clip_grad_value_),
    "torch's norm": clipping(nn.utils.clip_grad_norm_),
    "torch's value": clipping(nn.utils.clip_grad_value_),
    "checkpoint": checkpointing(reentrant=False),
    "reentrant checkpoint": checkpointing(reentrant=True),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*got a dense gradient")
@pytest.mark.parametrize("name", SCRIPTS)
def test_whatever_precedes_the_step_acts_as_in_torch(name):
    bags, optimizer = fused(ours.SGD)
    oracle = Oracle(bags)
    for model, own in (bags, optimizer), (oracle, torch.optim.SGD(oracle.parameters(), lr=0.1)):
        schedule = torch.optim.lr_scheduler.StepLR(own, 1, 0.5)
        for _ in range(2):
            before = weights_of(model)
            own.zero_grad()
            SCRIPTS[name](model, own)
            assert_equal(weights_of(model), before)
            own.step(), schedule.step()
    close(weights_of(bags), weights_of(oracle), rtol=1e-5, atol=1e-5)


def test_a_pending_gradient_prints_its_rows():
    layer = ours.EmbeddingBag(9, 1, mode="sum")
    ours.SGD(layer.parameters()).fuse(layer)
    layer(torch.tensor([[7, 7]])).sum().backward()
    assert "indices=tensor([[7]])" in repr(layer.weight.grad)
    assert "values=tensor([[2.]])" in repr(layer.weight.grad)
