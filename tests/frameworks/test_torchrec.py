"""Compares EmbeddingBagCollection with TorchRec's own."""

import copy
import importlib.util
import os

import pytest
import torch

import jaxsparse_torch as ours
from tests.bridge.layers import loss_of

if importlib.util.find_spec("fbgemm_gpu") is None and not os.environ.get("CI"):
    pytest.skip(
        "TorchRec needs FBGEMM, which has no build for this platform", allow_module_level=True
    )

import torchrec
from torchrec.optim import RowWiseAdagrad

close = torch.testing.assert_close
FEATURES = {"clicked": "item", "bought": "item", "tag": "tag"}


def pair(weighted=False, data_type=torchrec.DataType.FP32):
    tag_mode = "sum" if weighted else "mean"
    configs = [
        torchrec.EmbeddingBagConfig(50, 12, "item", data_type, ["clicked", "bought"]),
        torchrec.EmbeddingBagConfig(
            9, 4, "tag", data_type, pooling=torchrec.PoolingType[tag_mode.upper()]
        ),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    tables = {
        "item": ours.EmbeddingBag(50, 12, mode="sum"),
        "tag": ours.EmbeddingBag(9, 4, mode=tag_mode),
    }
    bags = ours.EmbeddingBagCollection(tables, FEATURES).to(next(theirs.parameters()).dtype)
    bags.load_state_dict(theirs.state_dict())
    return bags, theirs


def jagged(seed, weighted=False, keys=("tag", "unused", "bought", "clicked")):
    torch.manual_seed(seed)
    lengths = torch.randint(4, (len(keys), 7), dtype=torch.int32)
    limits = {"tag": 9, "unused": 10**9}
    ids = torch.cat(
        [
            torch.randint(limits.get(k, 50), (int(n.sum()),))
            for k, n in zip(keys, lengths, strict=True)
        ]
    )
    weights = torch.rand(len(ids)) if weighted else None
    return torchrec.KeyedJaggedTensor(list(keys), ids, weights, lengths.flatten())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_it_trains_as_torchrecs_collection_does(backend, weighted, fused):
    bags, theirs = pair(weighted)
    optimizers = [
        ours.RowWiseAdagrad(bags.parameters(), lr=0.1, eps=1e-10),
        RowWiseAdagrad(theirs.parameters(), lr=0.1),
    ]
    if fused:
        optimizers[0].fuse(bags)
    for seed in range(3):
        actual, expected = (model(jagged(seed, weighted)) for model in (bags, theirs))
        assert type(actual) is torchrec.KeyedTensor
        assert (actual.keys(), actual.length_per_key()) == (
            expected.keys(),
            expected.length_per_key(),
        )
        close(actual.to_dict(), expected.to_dict())
        for keyed, optimizer in zip((actual, expected), optimizers, strict=True):
            optimizer.zero_grad(), loss_of(keyed.values()).backward(), optimizer.step()
        if seed == 1:
            optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    close(bags.state_dict(), theirs.state_dict())
    theirs.load_state_dict(bags.state_dict())


def test_half_precision_tables_give_float32_as_torchrecs_do():
    bags, theirs = pair(data_type=torchrec.DataType.FP16)
    close(bags(jagged(0)).values(), theirs(jagged(0)).values(), rtol=2e-3, atol=1e-3)


def test_it_can_wrap_torchrecs_layers():
    theirs = pair()[1]
    bags = ours.EmbeddingBagCollection(theirs.embedding_bags, FEATURES)
    close(bags(jagged(0)).values(), theirs(jagged(0)).values())


def test_a_bad_batch_is_named():
    bags, batch = pair()[0], jagged(0)
    batch["bought"].values()[0] = 50
    with pytest.raises(IndexError, match="id 50 in feature 'bought'"):
        bags(batch)
    with pytest.raises(KeyError, match="lacks the features \\['bought'\\]"):
        bags(jagged(0, keys=("tag", "clicked")))
    uneven = torchrec.KeyedJaggedTensor(
        list(FEATURES), torch.arange(4), lengths=torch.ones(4, dtype=torch.int32),
        stride_per_key_per_rank=[[1], [2], [1]],
    )  # fmt: skip
    with pytest.raises(ValueError, match="batch size for each key"):
        bags(uneven)
