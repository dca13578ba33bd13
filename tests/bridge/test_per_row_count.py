import copy

import pytest
import torch

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_close, assert_equal, random_gradient, table, train


@pytest.mark.parametrize("name", ["SparseAdam", "Adam", "AdamW"])
def test_each_row_steps_as_under_a_torch_optimizer_of_its_own(backend, name):
    param, options = table(), {"lr": 0.1, "eps": 1e-3}
    optimizer = getattr(ours, name)([param], per_row_count=True, **options)
    rows = [torch.nn.Parameter(row.detach().clone()) for row in param]
    theirs = getattr(torch.optim, name.removeprefix("Sparse"))(rows, **options)
    for seed in range(6):
        grad, is_dense = random_gradient(seed, param, 4), seed == 3 and name != "SparseAdam"
        param.grad = grad.to_dense() if is_dense else grad
        for i, row in enumerate(rows):
            row.grad = grad.to_dense()[i] if is_dense or i in grad._indices() else None
        optimizer.step()
        theirs.step()
    assert_close(param.detach(), torch.stack(rows).detach())
    counts = [int(theirs.state[row].get("step", 0)) for row in rows]
    assert optimizer.state[param]["row_count"].tolist() == counts


def test_the_counts_are_saved_and_state_without_them_is_refused():
    first, second, plain = table(), table(), table()
    optimizers = [ours.Adam([param], per_row_count=True) for param in (first, second)]
    second.data.copy_(train(optimizers[0], first, range(3)))
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    assert_equal(train(optimizers[1], second, [7]), train(optimizers[0], first, [7]))
    train(without := ours.Adam([plain]), plain, [0])
    with pytest.raises(ValueError, match="row_count"):
        optimizers[1].load_state_dict(without.state_dict())
    with pytest.raises(ValueError, match="amsgrad and per_row_count"):
        ours.Adam([plain], amsgrad=True, per_row_count=True)


def test_exact_adamw_refuses_the_option_by_name_wherever_it_arrives():
    param, other = table(), table()
    refused = "ExactAdamW does not support per_row_count=True"
    with pytest.raises(ValueError, match=refused):
        ours.ExactAdamW([param], per_row_count=True)
    with pytest.raises(ValueError, match=refused):
        ours.ExactAdamW([{"params": [param], "per_row_count": True}])

    optimizer = ours.ExactAdamW([param], per_row_count=False)
    with pytest.raises(ValueError, match=refused):
        optimizer.add_param_group({"params": [other], "per_row_count": True})
    assert len(optimizer.param_groups) == 1

    counting = ours.AdamW([other], per_row_count=True)
    for seeds in [], [0]:
        train(counting, other, seeds)
        with pytest.raises(ValueError, match="cannot load.*per_row_count=True"):
            optimizer.load_state_dict(counting.state_dict())
        assert "per_row_count" not in optimizer.param_groups[0]

    optimizer.param_groups[0]["per_row_count"] = True
    before = param.detach().clone()
    with pytest.raises(ValueError, match=refused):
        train(optimizer, param, [0])
    assert_equal(param.detach(), before)
    assert not optimizer.state
