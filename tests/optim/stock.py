"""Builds every transformation that optax exports, with plain arguments."""

import inspect

import jax.numpy as jnp
import optax

_ARGUMENTS = {
    "learning_rate": 0.1,
    "step_size": 0.5,
    "step_size_fn": lambda count: 0.5 / (1 + count),
    "decay": 0.8,
    "max_delta": 0.3,
    "max_norm": 0.7,
    "threshold": 0.05,
    "clipping": 0.05,
    "max_backtracking_steps": 2,
    "max_linesearch_steps": 2,
    "max_consecutive_errors": 3,
    "eta": 0.1,
    "gamma": 0.5,
    "mask": True,
    "freeze_mask": False,
    "inner": optax.adam(0.1),
    "optimizer": optax.adam(0.1),
    "should_transform_fn": lambda step: step % 2 == 0,
}
_SPECIAL = {
    "add_decayed_weights": lambda: optax.add_decayed_weights(0.1),
    "add_noise": lambda: optax.add_noise(0.1, 0.5, key=0),
    "apply_every": lambda: optax.apply_every(2),
    "chain": lambda: optax.chain(optax.clip_by_global_norm(0.7), optax.adamw(0.1)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "lookahead": lambda: optax.lookahead(optax.sgd(0.1), 2, 0.5),
    "monitor": lambda: optax.monitor({"norm": optax.stateless(lambda g, _: optax.tree.norm(g))}),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "named_chain": lambda: optax.named_chain(("a", optax.clip(0.3)), ("b", optax.sgd(0.1))),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "partition": lambda: optax.partition({"a": optax.adam(0.1)}, "a"),
    "sgd": lambda: optax.sgd(0.1, momentum=0.9),
    "snapshot": lambda: optax.snapshot("norm", optax.tree.norm),
    "stateless": lambda: optax.stateless(lambda g, _: optax.tree.scale(2.0, g)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda g, p: jnp.tanh(g) + p),
}
# Other names for the above, and a measurement, which does not return updates.
_ALIASES = {
    "measure_with_ema",
    "multi_transform",
    "inject_stateful_hyperparams",
    "with_extra_args_support",
}


def build(name):
    if name in _SPECIAL:
        return _SPECIAL[name]()
    factory = getattr(optax, name)
    parameters = inspect.signature(factory).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty or p.name == "learning_rate"]
    return factory(**{name: _ARGUMENTS[name] for name in needed})


def _is_transformation(name):
    factory = getattr(optax, name)
    return (
        inspect.isfunction(factory)
        and not name.startswith("_")
        and ("GradientTransformation" in str(inspect.signature(factory).return_annotation))
    )


NAMES = sorted({*filter(_is_transformation, dir(optax)), *_SPECIAL} - _ALIASES)


def extra_arguments(name):
    return {"value": 1.5} if "polyak" in name else {}
