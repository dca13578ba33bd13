"""Defines the bridge's counterpart of runs.py. Add to these runs and change none."""

import numpy as np
import torch
from torch import nn

import jaxsparse
import jaxsparse_torch
from tests.stored.runs import AFTER, SHAPE, numbers

OPTIMIZERS = {
    "SparseAdam": lambda m: jaxsparse_torch.SparseAdam(m[0].parameters(), lr=0.1),
    "Adam": lambda m: jaxsparse_torch.Adam(m.parameters(), lr=0.1),
    "AdamW": lambda m: jaxsparse_torch.AdamW(m.parameters(), lr=0.1, weight_decay=0.2),
    "Adagrad": lambda m: jaxsparse_torch.Adagrad(m.parameters(), lr=0.1, lr_decay=0.1),
    "RowWiseAdagrad": lambda m: jaxsparse_torch.RowWiseAdagrad(m.parameters(), lr=0.1),
    "SGD": lambda m: jaxsparse_torch.SGD(m.parameters(), lr=0.1),
    "momentum": lambda m: jaxsparse_torch.SGD(m.parameters(), lr=0.1, momentum=0.9),
    "ExactAdamW": lambda m: jaxsparse_torch.ExactAdamW(m.parameters(), lr=0.1, weight_decay=0.2),
    "OptaxOptimizer": lambda m: jaxsparse_torch.OptaxOptimizer(
        m.parameters(), jaxsparse.adam, learning_rate=0.1
    ),
    "named_OptaxOptimizer": lambda m: jaxsparse_torch.OptaxOptimizer(
        m.named_parameters(), jaxsparse.partial_rowwise_adam, learning_rate=0.1
    ),
    "per_row_Adam": lambda m: jaxsparse_torch.Adam(m.parameters(), lr=0.1, per_row_count=True),
}


def initial_model():
    model = nn.Sequential(nn.Embedding(*SHAPE, sparse=True), nn.Linear(SHAPE[1], 2))
    for seed, param in enumerate(model.parameters()):
        param.data = torch.tensor(numbers(seed, *param.shape))
    return model


def train(model, optimizer, batches):
    for ids in batches:
        model(torch.tensor(ids)).sin().sum().backward()
        optimizer.step()
        model.zero_grad()


def finish(model, optimizer):
    """Returns the parameters at the end of the run, as one vector."""
    if isinstance(optimizer, jaxsparse_torch.ExactAdamW):
        optimizer.attach(model)
    train(model, optimizer, AFTER)
    return np.concatenate([tensor.numpy().ravel() for tensor in model.state_dict().values()])
