"""Defines the optimizers, tables and gradients that the bridge's tests share."""

import copy

import torch

import jaxsparse
import jaxsparse_torch as ours
from tests.helpers import each_name, normal

BUILDERS = {
    "SparseAdam": ours.SparseAdam,
    "Adagrad": ours.Adagrad,
    "Adam": ours.Adam,
    "AdamW": ours.AdamW,
    "SGD": lambda params, **options: ours.SGD(params, momentum=0.9, **options),
    "RowWiseAdagrad": ours.RowWiseAdagrad,
    "PartialRowWiseAdam": ours.PartialRowWiseAdam,
    "RowWiseRMSprop": ours.RowWiseRMSprop,
    # With an accumulator that starts at 0, FTRL steps from the initial weights as the others do.
    "Ftrl": lambda params, **options: ours.Ftrl(params, initial_accumulator_value=0.0, **options),
    "ExactAdamW": ours.ExactAdamW,
    "OptaxOptimizer": lambda params, **options: ours.OptaxOptimizer(params, lazy_adam, **options),
}


def on_both_back_ends(names=BUILDERS):
    """Runs a test with each optimizer's `name`, on the kernels and on XLA.

    OptaxOptimizer runs once. It compiles a program for each instance, and that program is a plain
    JAX step, which tests/optim checks on both back ends.
    """
    return each_name(names, on_xla=[name for name in names if name != "OptaxOptimizer"])


def lazy_adam(lr):
    return jaxsparse.adam(lr)


def table(*shape, fill=None, dtype=torch.float32):
    shape = shape or (10, 4)
    values = torch.tensor(normal(0, *shape)) if fill is None else torch.full(shape, float(fill))
    return torch.nn.Parameter(values.to(dtype))


def coo(ids, values, like):
    indices = torch.atleast_2d(torch.as_tensor(ids, dtype=torch.int64))
    values = torch.as_tensor(values, dtype=like.dtype).expand(
        indices.shape[1], *like.shape[len(indices) :]
    )
    return torch.sparse_coo_tensor(indices, values.clone(), like.shape, check_invariants=False)


def random_gradient(seed, like, nnz=12, k=1):
    generator = torch.Generator("cpu").manual_seed(seed)
    ids = torch.stack(
        [torch.randint(n, (nnz,), generator=generator, device="cpu") for n in like.shape[:k]]
    )
    return coo(
        ids.to(like.device), torch.tensor(normal(seed, nnz, *like.shape[k:], dtype="float64")), like
    )


def train(optimizer, param, seeds, **options):
    for seed in seeds:
        param.grad = random_gradient(seed, param, **options)
        optimizer.step()
    return param.detach()


def step(optimizer, param, *grads):
    for grad in grads:
        param.grad = grad
        optimizer.step()
    return param.detach()


def assert_close(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=actual.dtype).expand_as(actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def embedding(fill=1.0, sparse=True, **options):
    weights = torch.full((5, 2), fill)
    return torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=sparse, **options)


def look_up_and_step(layer, optimizer, *ids):
    for one in ids:
        optimizer.zero_grad()
        layer(torch.tensor([one])).square().sum().backward()
        optimizer.step()


def snapshot(optimizer):
    """Returns a copy of the parameters and the state."""
    params = [param.detach() for group in optimizer.param_groups for param in group["params"]]
    return copy.deepcopy((params, optimizer.state_dict()["state"]))
