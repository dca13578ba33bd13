"""Checks that `fuse` changes no number, and names a table that has changed."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from jaxsparse_torch._engine import lookup
from tests.bridge.helpers import BUILDERS, assert_equal
from tests.bridge.layers import (
    Oracle,
    backward,
    batch,
    collection,
    fused,
    gradients,
    loss_of,
    penalty,
    weights_of,
)

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("native")]
close = torch.testing.assert_close
FUSABLE = {name: build for name, build in BUILDERS.items() if name != "OptaxOptimizer"}
FUSABLE["per-row Adam"] = lambda params, **kw: ours.Adam(params, per_row_count=True, **kw)
FUSABLE["decaying SGD"] = lambda params, **kw: ours.SGD(params, weight_decay=0.1, **kw)


@pytest.fixture
def no_stored_gradient(monkeypatch):
    def refuse(*_):
        raise AssertionError("A fused gradient was summed and stored.")

    return lambda: monkeypatch.setattr(lookup, "table_gradients", refuse)


@pytest.mark.parametrize("name", FUSABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_rule_gives_the_unfused_step_and_state(name, dtype, no_stored_gradient):
    def train(fuse):
        bags = collection(dtype)
        for param in bags.parameters():
            param.grad_dtype = torch.promote_types(dtype, torch.float32)
        optimizer = FUSABLE[name](bags.parameters(), lr=0.1, stochastic_rounding=True)
        if name == "ExactAdamW":
            optimizer.attach(bags)
        if fuse:
            optimizer.fuse(bags), no_stored_gradient()
        for seed in range(3):
            optimizer.zero_grad()
            backward(bags, seed)
            optimizer.step()
        return bags.state_dict(), optimizer.state_dict()["state"]

    assert_equal(train(fuse=False), train(fuse=True))


def test_exact_adamw_catches_up_the_rows_that_a_collection_and_score_read():
    def train(module, build):
        bags = collection()
        words = ours.Embedding(40, 59)
        model = nn.ModuleList([bags, words])
        if module is torch.optim:
            model = nn.ModuleList([Oracle(bags), ours.revert(words)])
            for layer in model.modules():
                layer.sparse = False
        optimizer = build(model.parameters(), lr=0.05, weight_decay=0.1)
        if module is ours:
            optimizer.attach(model), optimizer.fuse(model)
        for seed in range(5):
            optimizer.zero_grad()
            query, ids = model[0](*batch(bags, seed)), (torch.arange(12).view(6, 2) + 9 * seed) % 40
            scores = (
                words.score(query, ids) if module is ours else (words(ids) * query[:, None]).sum(-1)
            )
            loss_of(scores.tanh() + scores / 9).backward()
            optimizer.step()
        return list(model.state_dict().values())

    close(train(ours, ours.ExactAdamW), train(torch.optim, torch.optim.AdamW), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
@pytest.mark.parametrize("backend_name", ["native", "xla"])
def test_training_under_a_scaler_matches_torchs_layers_and_optimizer(
    name, backend_name, monkeypatch
):
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", backend_name)
    bags, optimizer = fused(getattr(ours, name))
    oracle = Oracle(bags)
    for model, own in (
        (bags, optimizer),
        (oracle, getattr(torch.optim, name)(oracle.parameters(), lr=0.1)),
    ):
        scaler = torch.amp.GradScaler("cpu")
        for factor in 1, torch.inf, 1:
            own.zero_grad()
            scaler.scale(factor * loss_of(model(*batch(model)).square())).backward()
            scaler.step(own), scaler.update()
        assert scaler.get_scale() == 2**15
    close(weights_of(bags), weights_of(oracle))


def test_weights_for_the_ids_may_be_refilled_after_backward():
    layer = ours.EmbeddingBag.from_pretrained(torch.zeros(3, 1), freeze=False, mode="sum")
    optimizer, weights = ours.SGD(layer.parameters(), lr=1), torch.tensor([[2.0, 3.0]])
    optimizer.fuse(layer)
    layer(torch.tensor([[0, 2]]), None, weights).sum().backward()
    weights.fill_(9), optimizer.step()
    assert layer.weight.flatten().tolist() == [-2, 0, -3]


def test_a_private_gradient_is_not_copied():
    bags, _ = fused()
    pooled, addresses = bags(*batch(bags)), []
    pooled.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    pooled.square().sum().backward()
    ((kept, _),) = bags.embedding_bags["tag"].weight.grad.factored.parts
    assert [kept.rows.data_ptr()] == addresses


def test_removing_the_handle_or_copying_the_model_gives_ordinary_gradients():
    bags = collection()
    oracle, optimizer = Oracle(bags), ours.SGD(bags.parameters())
    with optimizer.fuse(bags):
        twins = copy.deepcopy(bags), pickle.loads(pickle.dumps(bags))
        backward(bags, 1)
        assert all(type(param.grad) is not torch.Tensor for param in bags.parameters())
    for model in oracle, *twins:
        backward(model, 1)
    for model in bags, *twins:
        assert all(type(param.grad) is torch.Tensor for param in model.parameters())
        close(gradients(model), gradients(oracle))
    bags.zero_grad(), backward(bags)
    assert all(type(param.grad) is torch.Tensor for param in bags.parameters())


def test_a_fused_model_is_freed():
    bags, optimizer = fused()
    backward(bags), optimizer.step()
    tables = [weakref.ref(param) for param in bags.parameters()]
    del bags, optimizer
    gc.collect(), gc.collect()
    assert [table() for table in tables] == [None] * 3


def replace_weight(bags):
    bags.embedding_bags["tag"].weight = nn.Parameter(torch.zeros(5, 3))


def replace_layer(bags):
    bags.embedding_bags["tag"] = ours.EmbeddingBag(5, 3)


def shrink(bags):
    bags.embedding_bags["tag"].weight.data = torch.zeros(1, 3)


def widen(bags):
    bags.embedding_bags["tag"].weight.data = torch.zeros(5, 300)


def cast(bags):
    bags.embedding_bags["tag"].weight.data = torch.zeros(5, 3, dtype=torch.float64)


@pytest.mark.parametrize("change", [replace_weight, replace_layer, shrink, widen, cast])
@pytest.mark.parametrize("when", ["before forward", "before backward", "before step"])
def test_a_changed_table_is_named_and_nothing_is_stepped(change, when):
    bags, optimizer = fused()
    args = batch(bags)
    backward(bags), optimizer.step(), optimizer.zero_grad()
    others = [bags.embedding_bags[name].weight for name in ("item", "word")]
    before = copy.deepcopy((others, optimizer.state_dict()["state"]))
    with pytest.raises(RuntimeError, match="table 'tag', of the features \\['tag'\\].*fuse"):
        when == "before forward" and change(bags)
        loss = loss_of(bags(*args))
        when == "before backward" and change(bags)
        loss.backward()
        when == "before step" and change(bags)
        optimizer.step()
    assert_equal((others, optimizer.state_dict()["state"]), before)


def test_a_freed_table_or_state_is_refused():
    for pick in (lambda table, _: table), (lambda table, optimizer: optimizer.state[table]["sum"]):
        bags, optimizer = fused()
        backward(bags), optimizer.step()
        pick(bags.embedding_bags["tag"].weight, optimizer).untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="freed or cut short"):
            optimizer.step()


def test_a_grown_table_can_be_fused_again():
    bags, optimizer = fused(ours.SGD, lr=1.0)
    backward(bags), optimizer.step(), optimizer.zero_grad()
    table = bags.embedding_bags["tag"].weight
    torch.utils.swap_tensors(table, nn.Parameter(torch.zeros(8, 3)))
    optimizer.fuse(bags)
    bags(torch.full((4, 1, 1), 7)).sum().backward()
    optimizer.step()
    assert table[:, 0].tolist() == [0] * 7 + [-1]


def test_state_that_is_loaded_or_strided_is_stepped():
    (bags, optimizer), (twin, other) = fused(), fused()
    for seed in range(3):
        for model, own in (bags, optimizer), (twin, other):
            own.zero_grad(), backward(model, seed), own.step()
        optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
        state = optimizer.state[bags.embedding_bags["tag"].weight]
        state["sum"] = state["sum"].T.contiguous().T
    close(weights_of(bags), weights_of(twin))


def test_what_cannot_fuse_says_so():
    bags, plain = collection(), nn.Embedding(3, 2, sparse=True)
    with pytest.raises(ValueError, match="OptaxOptimizer cannot fuse"):
        BUILDERS["OptaxOptimizer"](bags.parameters(), lr=0.1).fuse(bags)
    with pytest.raises(ValueError, match="amsgrad"):
        ours.Adam(bags.parameters(), amsgrad=True).fuse(bags)
    for model in plain, bags:
        with pytest.raises(ValueError, match="convert"):
            ours.SGD(plain.parameters()).fuse(model)
    with pytest.raises(TypeError, match="takes the model"):
        ours.SGD(bags.parameters()).fuse(bags.parameters())


@pytest.mark.parametrize("fuse", [False, True])
def test_a_dense_gradient_warns_once_for_each_table(fuse):
    quiet = {
        "max": nn.EmbeddingBag(5, 2, mode="max"),
        "dense": ours.EmbeddingBag(5, 2, sparse=False),
    }
    bags = ours.EmbeddingBagCollection({"item": nn.EmbeddingBag(5, 2), **quiet})
    words = ours.Embedding(5, 2)
    model = nn.ModuleList([bags, words])
    if fuse:
        ours.SGD(model.parameters()).fuse(model)
    with pytest.warns(UserWarning, match="dense gradient") as caught:
        for _ in range(2):
            (bags(*batch(bags)).sum() + words(torch.tensor([1])).sum() + penalty(model)).backward()
    messages = sorted(str(warning.message) for warning in caught)
    assert len(messages) == 2
    assert "'item'" in messages[0] and "Embedding(5, 2" in messages[1]


def test_a_combined_optimizer_fuses_each_members_tables(no_stored_gradient):
    def train(fuse):
        bags, head = collection(), nn.Linear(59, 1)
        item, *others = bags.parameters()
        members = [
            ours.Ftrl([item]),
            ours.PartialRowWiseAdam(others),
            torch.optim.Adam(head.parameters()),
        ]
        optimizer = ours.CombinedOptimizer(members)
        if fuse:
            optimizer.fuse(nn.ModuleList([bags, head])), no_stored_gradient()
        for seed in range(3):
            optimizer.zero_grad(), head(bags(*batch(bags, seed))).square().sum().backward()
            optimizer.step()
        return weights_of(bags)

    assert_equal(train(fuse=False), train(fuse=True))
    bags = collection()
    with pytest.raises(ValueError, match="give the tables to one of jaxsparse_torch's"):
        ours.CombinedOptimizer([torch.optim.SGD(bags.parameters())]).fuse(bags)


def new_state(optimizer, table):
    optimizer.state[table] = {"step": torch.tensor(7.0), "sum": torch.full_like(table, 9)}


CHANGES = {
    "rate": lambda optimizer, _: optimizer.param_groups[0].update(lr=0.5, maximize=True),
    "count": lambda optimizer, table: optimizer.state[table]["step"].fill_(40),
    "array": lambda optimizer, table: optimizer.state[table].update(sum=torch.full_like(table, 9)),
    "state": new_state,
    "memory": lambda _, table: setattr(table, "data", table.data + 1),
    "frozen": lambda _, table: table.requires_grad_(False),
    "dropped": lambda optimizer, _: optimizer.param_groups[0]["params"].pop(1),
    "group": lambda optimizer, _: optimizer.param_groups.__setitem__(
        0, optimizer.param_groups[0] | {"lr": 1}
    ),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("fuse", [False, True])
def test_a_change_between_two_alike_steps_is_seen(name, fuse):
    bags = collection()
    oracle = Oracle(bags)
    for model, module in (bags, ours), (oracle, torch.optim):
        optimizer = module.Adagrad(model.parameters(), lr=0.1, lr_decay=0.1, eps=0.1)
        if fuse and module is ours:
            optimizer.fuse(model)
        for seed in range(4):
            if seed == 2:
                CHANGES[name](optimizer, model.embedding_bags["tag"].weight)
            model.zero_grad(), backward(model, seed), optimizer.step()
    close(weights_of(bags), weights_of(oracle))


def test_two_optimizers_of_one_table_keep_their_own_state():
    def train(fuse):
        bags = collection()
        optimizers = [ours.Adagrad(bags.parameters(), lr=rate) for rate in (0.1, 0.2)]
        if fuse:
            optimizers[0].fuse(bags)
        for seed, turn in enumerate([0, 0, 1, 0, 1]):
            bags.zero_grad(), backward(bags, seed), optimizers[turn].step()
        return weights_of(bags)

    assert_equal(train(fuse=False), train(fuse=True))


def test_a_functional_call_with_other_tables_is_not_fused():
    bags, optimizer = fused()
    args, others = batch(bags), {name: 2 * p for name, p in bags.named_parameters()}
    with torch.no_grad():
        expected = 2 * bags(*args)
    close(torch.func.functional_call(bags, others, args), expected)
    backward(bags), optimizer.step()


def test_swapping_parameters_in_place_keeps_the_batch_safe_to_refill():
    layer = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = ours.SGD(layer.parameters(), lr=1)
    for step in range(4):
        optimizer.zero_grad()
        if step == 2:
            torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.detach()))
        layer(ids := torch.tensor([1])).sum().backward()
        if step == 3:
            ids.fill_(2)
        optimizer.step()
    assert layer.weight.flatten().tolist() == [0, -4, 0]
