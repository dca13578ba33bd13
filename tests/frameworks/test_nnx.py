"""Compares with nnx's own training with Adagrad, whose lazy and dense steps agree."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsparse
from tests.helpers import ROOT, assert_close

IDS = jnp.array([[3, 3], [7, 1], [0, 7]])


class Model(nnx.Module):
    def __init__(self, rows=10):
        rngs = nnx.Rngs(0)
        self.table = self.twin = nnx.Embed(rows, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids, rngs=None):
        return self.head(
            self.dropout(self.norm(self.table(ids[:, 0]) * self.twin(ids[:, 1])), rngs=rngs)
        )


def loss(model, ids, rngs=None):
    return jnp.sin(model(ids, rngs)).sum()


def numbers(tree):
    def raw(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return [raw(x) for x in jax.tree.leaves(tree, is_leaf=jaxsparse.is_sparse)]


def make_step(module):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, rngs, ids):
        value, grads = module.value_and_grad(loss)(model, ids, rngs=rngs)
        optimizer.update(model, grads)
        return value

    return step


@pytest.mark.parametrize("rngs_are_passed", [False, True])
def test_training_matches_with_batch_statistics_and_random_streams(rngs_are_passed):
    results = []
    for module, tx in (jaxsparse.nnx, jaxsparse.adagrad(0.1)), (nnx, optax.adagrad(0.1)):
        model, rngs, step = Model(), nnx.Rngs(1) if rngs_are_passed else None, make_step(module)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        values = [step(model, optimizer, rngs, (IDS + i) % 10) for i in range(4)]
        results.append(numbers((values, nnx.state((model, optimizer, rngs)))))
        assert model.norm.mean[...].any()
    assert_close(*results, atol=1e-5)


def test_the_step_costs_the_batch():
    model = Model(100_000)
    optimizer = nnx.Optimizer(model, jaxsparse.adam(0.1), wrt=nnx.Param)
    assert (
        jaxsparse.check_step(make_step(jaxsparse.nnx), model, optimizer, None, IDS).problems == []
    )
    assert jaxsparse.check_step(make_step(nnx), model, optimizer, None, IDS).problems


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"argnums": (0, 1)},
        {"argnums": (2, nnx.DiffState(0, nnx.PathContains("embedding")))},
        {"argnums": 3},
    ],
)
def test_arguments_and_results_are_those_of_nnx(options):
    def several(model, scale, others, variable, name):
        setattr(model, name, nnx.Intermediate(model.table(IDS)))
        value = scale * loss(model, IDS) * variable[...] + others["layer"](jnp.ones(2)).sum()
        return value, {"twice": 2 * value}

    results = []
    for module in jaxsparse.nnx, nnx:
        model, others = Model(), {"layer": nnx.Linear(2, 1, rngs=nnx.Rngs(0))}
        decorate = module.grad(has_aux=True, **options)
        result = decorate(several)(model, 2.0, others, nnx.Param(jnp.array(3.0)), name="rows")
        results.append((result, nnx.state(model)))
    ours, theirs = (jax.tree.structure(x, is_leaf=jaxsparse.is_sparse) for x in results)
    assert ours == theirs
    assert_close(*map(numbers, results), atol=1e-4)


def pop_the_cache(model):
    model.seen = nnx.Intermediate(nnx.pop(model, nnx.Cache)["head"]["cache"][...] + 1)


CHANGES = {
    "pop": lambda model: nnx.pop(model, nnx.Cache),
    "pop_and_add": pop_the_cache,
    "remove_a_module": lambda model: delattr(model, "norm"),
    "add_a_module": lambda model: setattr(model, "extra", nnx.BatchNorm(2, rngs=nnx.Rngs(0))),
    "change_a_type": lambda model: setattr(model.head, "cache", nnx.BatchStat(jnp.ones(3))),
    "set_an_attribute": lambda model: model.eval(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_loss_changes_the_models_structure_as_under_nnx(name):
    def changing(model):
        value = model.table(IDS).sum()
        model.dropout.rngs()  # This advances a variable that the model keeps.
        CHANGES[name](model)
        return value

    results = []
    for module in jaxsparse.nnx, nnx:
        model = Model()
        model.head.cache = nnx.Cache(jnp.ones(2))
        head, variable, structure = model.head, model.table.embedding, nnx.graphdef(model)
        array = variable.get_value()
        module.grad(changing)(model)
        assert nnx.graphdef(model) != structure
        assert model.head is head
        assert model.twin.embedding is variable
        assert module is nnx or variable.get_value() is array
        results.append(nnx.split(model))
    assert results[0][0] == results[1][0]
    assert_close(numbers(results[0][1]), numbers(results[1][1]))


def test_a_loss_that_changes_nothing_may_read_a_model_from_outside_jit():
    model = nnx.Embed(10, 1, rngs=nnx.Rngs(0))
    grads = jax.jit(lambda ids: jaxsparse.nnx.grad(lambda m: m(ids).sum())(model))(IDS)
    assert_close(grads, np.bincount(IDS.ravel(), minlength=10)[:, None])


def recipe(heading, **names):
    """Runs the program under a heading of the nnx page, and returns the names that it defines."""
    section = (ROOT / "docs/frameworks/nnx.md").read_text("utf-8").split(f"## {heading}")[1]
    names |= {"jax": jax, "jnp": jnp, "jaxsparse": jaxsparse, "nnx": nnx}
    exec(section.split("```python")[1].split("```")[0], names)
    return names


def test_the_pages_recipe_for_exact_adamw_gives_dense_adamw_at_the_batchs_cost():
    model, dense = Model(100_000), Model(100_000)
    names = recipe("Exact AdamW", model=model, loss=loss, ids=IDS)
    ours, step = names["optimizer"], make_step(nnx)
    theirs = nnx.Optimizer(dense, optax.adamw(0.01, weight_decay=0.1), wrt=nnx.Param)
    step(dense, theirs, None, IDS)
    for i in range(1, 6):
        names["step"](model, ours, (IDS + 2 * i) % 10)
        step(dense, theirs, None, (IDS + 2 * i) % 10)
    names["catch_up"](model, ours)
    assert_close(numbers(nnx.state(model)), numbers(nnx.state(dense)), atol=1e-4)
    assert jaxsparse.check_step(names["step"], model, ours, IDS).problems == []


@pytest.mark.kernels
def test_a_step_that_rounds_stochastically_costs_the_batch():
    model = nnx.Embed(100_000, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jaxsparse.adam(1e-3), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids, key):
        optimizer.update(model, jaxsparse.nnx.grad(lambda m: (m(ids) ** 2).sum())(model), key=key)

    assert jaxsparse.check_step(step, model, optimizer, IDS, jax.random.key(0)).problems == []


def test_training_goes_on_after_rows_are_added_and_reset():
    model = nnx.Embed(4, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jaxsparse.adam(0.1, per_row_count=True), wrt=nnx.Param)

    def step(*ids):
        grads = jaxsparse.nnx.grad(lambda m: (m(jnp.array(ids)) ** 2).sum())(model)
        optimizer.update(model, grads)

    def change(function, argument):
        trees = nnx.as_pure((nnx.state(model, nnx.Param), optimizer.opt_state))
        params, state = function(optimizer.tx, *trees, nnx.State({"embedding": argument}))
        nnx.update(model, params)
        nnx.update(optimizer.opt_state, nnx.state(state))

    step(0, 1)
    change(jaxsparse.grow, jnp.full((2, 1), -3.0))
    change(functools.partial(jaxsparse.reset_rows, values=-2.0), jnp.array([1]))
    step(1, 5)  # With fresh state, Adam's step is the learning rate, against the gradient's sign.
    assert_close(model.embedding[:, 0], np.array([0.9, -1.9, 1, 1, -3, -2.9]), atol=1e-4)


@pytest.mark.parametrize("wrapped", [False, True])
def test_frozen_flags_may_be_bare_or_inside_variables(wrapped):
    model = nnx.Embed(2, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    flags = jax.tree.map(lambda _: np.array([True, False]), nnx.state(model))
    tx = jaxsparse.freeze_rows(jaxsparse.sgd(1.0), flags if wrapped else nnx.as_pure(flags))
    grads = jaxsparse.nnx.grad(lambda m: m(jnp.arange(2)).sum(), sparse=True)(model)
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
    assert model.embedding[:, 0].tolist() == [1, 0]


def test_without_graph_updates_the_gradient_is_a_module():
    model = nnx.Embed(10, 2, rngs=nnx.Rngs(0))
    ours, theirs = (
        m.grad(lambda m: m(IDS).sum(), graph=False)(model) for m in (jaxsparse.nnx, nnx)
    )
    assert type(ours) is type(theirs) is nnx.Embed
    assert_close(numbers(ours), numbers(theirs))


def test_sparse_chooses_and_guarantees():
    grads = jaxsparse.nnx.grad(loss, sparse=False)(Model(), IDS)
    assert not any(map(jaxsparse.is_sparse, numbers(grads)))
    with pytest.raises(ValueError, match="used whole"):
        jaxsparse.nnx.grad(lambda m: m.attend(m(IDS)).sum(), sparse=True)(Model().table)


def test_mistakes_say_what_to_do():
    with pytest.raises(TypeError, match="allow_int=True is not supported"):
        jaxsparse.nnx.grad(loss, allow_int=True)
    with pytest.raises(ValueError, match="bound method"):
        jaxsparse.nnx.grad(Model().__call__)
    with pytest.raises(TypeError, match="by position"):
        jaxsparse.nnx.grad(loss)(model=Model(), ids=np.array(IDS))
    with pytest.raises(TypeError, match="must return a pair"):
        jaxsparse.nnx.grad(loss, has_aux=True)(Model(), IDS)


def test_the_warning_for_a_tied_embed_names_the_line_of_the_user():
    def tied(embed):
        return embed.attend(embed(jnp.arange(3))).sum()

    line = tied.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"used whole at \S*test_nnx.py:{line} "):
        jaxsparse.nnx.grad(tied)(nnx.Embed(9, 2, rngs=nnx.Rngs(0)))
