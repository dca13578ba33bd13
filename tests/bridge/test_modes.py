"""Crosses each layer, fused or not, with each of torch's modes, against torch's own layers."""

import concurrent.futures
import copy
import functools

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

import jaxsparse_torch as ours
from tests.bridge.layers import BATCH, Oracle, batch, collection, loss_of, weights_of

close = torch.testing.assert_close


class Rows(nn.Module):
    """Looks rows up. In each model, `dense` makes a float input, whose dtype autocast lowers."""

    def __init__(self):
        super().__init__()
        self.layer, self.dense = ours.Embedding(30, 4, padding_idx=1), nn.Linear(4, 4)

    def inputs(self):
        return torch.randn(BATCH, 4), torch.randint(30, (BATCH, 4))

    def forward(self, x, ids):
        return self.layer(ids) * self.dense(x)[:, None]

    def in_torch(self, x, ids):
        return self(x, ids)


class Scores(Rows):
    def forward(self, x, ids):
        return self.layer.score(self.dense(x), ids)

    def in_torch(self, x, ids):
        return (self.layer(ids) * self.dense(x)[:, None]).sum(-1)


class WeightedBags(Rows):
    def __init__(self):
        super().__init__()
        self.layer = ours.EmbeddingBag(30, 4, mode="sum", padding_idx=1)

    def forward(self, x, ids):
        return self.layer(ids, None, self.dense(x))

    def in_torch(self, x, ids):
        return self.layer(ids, None, self.dense(x).float())


class MeanBags(Rows):
    """Leaves ids after the last offset, which belong to no bag."""

    def __init__(self):
        super().__init__()
        self.layer = ours.EmbeddingBag(30, 4, include_last_offset=True)

    def inputs(self):
        return torch.randn(3, 4), torch.randint(30, (9,)), torch.tensor([0, 2, 2, 7])

    def forward(self, x, ids, offsets):
        return self.layer(ids, offsets) * self.dense(x)

    def in_torch(self, x, ids, offsets):
        return self(x, ids[:7], offsets)


class FlatCollection(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dense = collection(), nn.Linear(4, 1)

    def inputs(self):
        return torch.randn(BATCH, 4), *batch(self.layer)

    def forward(self, x, ids, offsets):
        return self.layer(ids, offsets) * self.dense(x)

    def in_torch(self, x, ids, offsets):
        return Oracle.forward(self.layer, ids, offsets) * self.dense(x)


class CubeAndDictCollection(FlatCollection):
    def inputs(self):
        return torch.randn(BATCH, 4), torch.randint(5, (4, BATCH, 2))

    def forward(self, x, ids):
        by_name = {"clicked": ids[0], "tag": ids[1], "bought": ids[2], "word": ids[3]}
        return (self.layer(ids) + self.layer(by_name)) * self.dense(x)

    def in_torch(self, x, ids):
        return 2 * super().in_torch(x, ids.flatten(), torch.arange(0, ids.numel() + 1, 2))


def plainly(run, *args):
    loss_of(result := run(*args)).backward()
    return result


def compiled(model, *args):
    torch.compiler.reset()  # Past a few compilations of one function, torch would run it eagerly.
    return plainly(torch.compile(model, backend="eager", fullgraph=True), *args)


def exported(model, *args):
    return plainly(torch.export.export(model, args).module(), *args)


def scripted(model, *args):
    return plainly(torch.jit.script(model), *args)


def after_faking(model, *args):
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = model(*args)
    result = plainly(model, *args)
    assert isinstance(fake, FakeTensor)
    assert (fake.shape[-1], fake.dtype) == (result.shape[-1], result.dtype)
    return result


def under_autocast(run, *args):
    with torch.autocast("cpu", torch.bfloat16):
        return plainly(run, *args)


def checkpointed(reentrant, model, x, *ids):
    x = x.clone().requires_grad_()
    return plainly(functools.partial(checkpoint, model, use_reentrant=reentrant), x, *ids)


def on_threads(run, *args, threads=4):
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return torch.stack(list(pool.map(lambda _: plainly(run, *args), range(16))))


MODELS = [Rows, Scores, WeightedBags, MeanBags, FlatCollection, CubeAndDictCollection]
# Each mode takes the passes of our model, and has a way to take those of the oracle.
MODES = {
    "compile": (compiled, plainly),
    "export": (exported, plainly),
    "script": (scripted, plainly),
    "fake tensors": (after_faking, plainly),
    "autocast": (under_autocast, under_autocast),
    "checkpoint": (functools.partial(checkpointed, False), plainly),
    "reentrant checkpoint": (functools.partial(checkpointed, True), plainly),
    "threads": (on_threads, functools.partial(on_threads, threads=1)),
}
REFUSED = {
    (FlatCollection, "script"): "cannot compile an EmbeddingBagCollection.*torch.export",
    (CubeAndDictCollection, "script"): "cannot compile an EmbeddingBagCollection.*torch.export",
    (FlatCollection, "fake tensors"): "EmbeddingBagCollection cannot divide.*ShapeEnv",
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("build", MODELS)
def test_a_step_is_that_of_torchs_layers_or_is_refused_by_name(build, mode, fused):
    torch.manual_seed(0)
    model = build()
    oracle, args = ours.revert(copy.deepcopy(model)), model.inputs()
    optimizer = ours.SGD(model.parameters(), lr=0.1)
    if fused:
        optimizer.fuse(model)
    run, run_oracle = MODES[mode]
    if refusal := REFUSED.get((build, mode)):
        with pytest.raises(RuntimeError, match=refusal):
            run(model, *args)
        return
    close(run(model, *args), run_oracle(oracle.in_torch, *args))
    optimizer.step(), torch.optim.SGD(oracle.parameters(), lr=0.1).step()
    # Under autocast, the dense layer's gradient is rounded to bfloat16.
    close(weights_of(model.dense), weights_of(oracle.dense), rtol=0.01, atol=0.01)
    close(weights_of(model.layer), weights_of(oracle.layer))


def test_fake_flat_ids_are_pooled_once_the_mode_has_a_shape_env():
    bags = collection()
    args = batch(bags)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        fake = bags(*args)
    assert isinstance(fake, FakeTensor) and fake.shape == bags(*args).shape
