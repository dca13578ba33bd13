"""Builds collections, their batches, and an oracle made of torch's own layers."""

import copy
import itertools

import torch
from torch import nn

import jaxsparse_torch as ours

FEATURES = {"clicked": "item", "tag": "tag", "bought": "item", "word": "word"}
BATCH = 6


def tables(dtype=torch.float32):
    """Returns torch's layers, with mixed widths, modes and padding."""
    torch.manual_seed(0)
    return {
        "item": nn.EmbeddingBag(30, 20, mode="sum", sparse=True, dtype=dtype),
        "tag": nn.EmbeddingBag(5, 3, mode="mean", sparse=True, padding_idx=0, dtype=dtype),
        "word": nn.EmbeddingBag(900, 16, mode="sum", sparse=True, padding_idx=-1, dtype=dtype),
    }


def collection(dtype=torch.float32):
    return ours.EmbeddingBagCollection(tables(dtype), FEATURES)


class Oracle(nn.Module):
    """Pools each feature of a collection's flat batch with a copy of its layer, in torch's code."""

    def __init__(self, bags, dtype=None):
        super().__init__()
        self.features = bags.features
        self.embedding_bags = ours.revert(copy.deepcopy(bags.embedding_bags)).to(dtype)

    def forward(self, ids, offsets, weights=None):
        size, parts = (len(offsets) - 1) // len(self.features), []
        for i, table in enumerate(self.features.values()):
            layer, bounds = self.embedding_bags[table], offsets[i * size : (i + 1) * size + 1]
            span = slice(int(bounds[0]), int(bounds[-1]))
            starts = (bounds - bounds[0])[: None if layer.include_last_offset else -1]
            parts.append(layer(ids[span], starts, None if weights is None else weights[span]))
        return torch.cat(parts, 1)


def batch(bags, seed=0, size=BATCH, longest=4, dtype=torch.int64):
    """Returns flat ids and offsets, with some bags empty."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (len(bags.features), size), generator=generator)
    ids = [
        torch.randint(len(bags.embedding_bags[table].weight), (int(count),), generator=generator)
        for table, count in zip(bags.features.values(), lengths.sum(1), strict=True)
    ]
    offsets = [0, *itertools.accumulate(lengths.flatten().tolist())]
    return torch.cat(ids).to(dtype), torch.tensor(offsets, dtype=dtype)


def loss_of(pooled):
    """Returns a loss whose gradient differs in every entry, and is exact in half precision."""
    slopes = (8 * torch.arange(pooled.numel()).cos()).round() / 8 + 1 / 16
    return (pooled * slopes.view_as(pooled).to(pooled.dtype)).sum()


def gradients(model):
    return [None if p.grad is None else p.grad.to_dense() for p in model.parameters()]


def weights_of(model):
    return [param.detach().clone() for param in model.parameters()]


def fused(build=ours.Adagrad, dtype=torch.float32, **options):
    bags = collection(dtype)
    optimizer = build(bags.parameters(), **{"lr": 0.1} | options)
    optimizer.fuse(bags)
    return bags, optimizer


def backward(model, seed=0):
    loss_of(model(*batch(model, seed)).square()).backward()


def penalty(model):
    return sum(param.square().sum() for param in model.parameters())
