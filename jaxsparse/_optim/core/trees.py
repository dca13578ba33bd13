"""Walks trees that mix dense arrays, `SparseRows`, BCOO and `None`, with errors that name the leaf.

A `SparseRows` is the gradient or update of a dense table. A BCOO is a parameter that is itself a
sparse matrix, or the gradient of one. Optimizers treat a BCOO as the dense array of its stored
values.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.sparse import BCOO

from ..._rows import SparseRows, is_sparse
from ..._rows.bcoo import is_bcoo, stored, with_data
from ..._types import Tree, TreeDef

_WRAP = "If it is an (indices, values) pair, wrap it: jaxsparse.SparseRows(indices, values, shape)."
BCOO_FOR_DENSE = "For a dense table, convert it: jaxsparse.SparseRows.from_bcoo(matrix)."


def holds_bcoo(tree: Tree) -> bool:
    """Returns whether any leaf of `tree` is a BCOO."""
    return any(map(is_bcoo, jax.tree.leaves(tree, is_leaf=is_leaf)))


def is_leaf(x: object) -> bool:
    """Returns whether `x` is `None`, a `SparseRows` or a BCOO, each of which counts as one leaf."""
    return x is None or isinstance(x, SparseRows | BCOO)


def map_params(f: Callable[[jax.Array], Tree], params: Tree) -> Tree:
    """Maps a function over parameters.

    Args:
        f: A function of an array. For a BCOO it is given the stored values.
        params: The parameters.

    Returns:
        A tree like `params`, with the result of `f` in place of each array or BCOO.
    """
    return jax.tree.map(lambda p: f(stored(p)), params, is_leaf=is_bcoo)


class Gradients:
    """Flattens a tree of gradients or updates, and matches other trees to it.

    Args:
        tree: A tree of dense arrays, `SparseRows`, BCOO and `None`.

    Attributes:
        leaves: The gradients, in order. A BCOO is replaced by its stored values. A missing gradient
            is `None`, and so is the float0 gradient of an integer parameter.
    """

    def __init__(self, tree: Tree) -> None:
        self._structure: TreeDef
        pairs, self._structure = jax.tree.flatten_with_path(tree, is_leaf=is_leaf)
        self._paths = [path for path, _ in pairs]
        self._given = [leaf for _, leaf in pairs]
        self.leaves = [None if _is_float0(leaf) else stored(leaf) for leaf in self._given]
        for i, leaf in enumerate(self.leaves):
            if is_sparse(leaf) and any(isinstance(x, optax.MaskedNode) for x in leaf._leaves):
                raise TypeError(
                    f"The SparseRows at {self.name(i)} was masked in parts, by a function that "
                    "labels its indices and values as if they were parameters. Give optax.partition "
                    "and optax.masked a tree of labels, such as labels_fn(params)."
                )

    def name(self, index: int) -> str:
        """Returns the path of the leaf at `index` as text, for errors."""
        return _name(self._paths[index])

    def check_floats(self) -> None:
        """Raises a TypeError if a dense gradient is neither floating-point nor complex."""
        for i, leaf in enumerate(self.leaves):
            if leaf is None or is_sparse(leaf):
                continue
            dtype = jnp.result_type(leaf)
            if not jnp.issubdtype(dtype, jnp.inexact):
                raise TypeError(
                    f"The gradient at {self.name(i)} has dtype {dtype}, not a float type. {_WRAP} "
                    "A leaf that is not trained takes None."
                )

    def align(self, other: Tree, what: str) -> list[Any]:
        """Flattens another tree to match the gradients.

        Args:
            other: A tree like the gradients. It may have a whole subtree where a gradient is
                `None`.
            what: What `other` holds, such as "parameter" or "state", for errors.

        Returns:
            The part of `other` at each of `leaves`.

        Raises:
            ValueError: If the trees do not match.
            TypeError: If `what` is "parameter", and a dense parameter has a BCOO gradient.
        """
        try:
            parts = self._structure.flatten_up_to(other)
        except (ValueError, TypeError):
            raise ValueError(self._describe_mismatch(other, what)) from None
        for leaf, part in zip(self.leaves, parts, strict=True):
            if leaf is not None and not (hasattr(part, "shape") or jnp.isscalar(part)):
                raise ValueError(self._describe_mismatch(other, what))
        if what == "parameter":
            self._check_bcoo(parts)
        return parts

    def _check_bcoo(self, params: list[Any]) -> None:
        for i, (given, param) in enumerate(zip(self._given, params, strict=True)):
            if is_bcoo(given) and not is_bcoo(param):
                raise TypeError(
                    f"The gradient or update at {self.name(i)} is a BCOO, which stands for the stored "
                    f"values of a BCOO parameter, but that parameter is dense. {BCOO_FOR_DENSE}"
                )

    def check_shape(
        self, index: int, found: tuple[int, ...], what: str, expected: tuple[int, ...] | None = None
    ) -> None:
        """Checks the shape of an array that goes with one gradient.

        Args:
            index: The gradient's position in `leaves`.
            found: The array's shape.
            what: What the array is, such as "parameter" or "state", for the error.
            expected: The shape that the array must have. By default, the gradient's shape.

        Raises:
            ValueError: If the shapes differ.
        """
        leaf = self.leaves[index]
        shape = shape_of(leaf)
        if found != (shape if expected is None else expected):
            fix = (
                "Build the SparseRows with the whole table's shape"
                if is_sparse(leaf)
                else "If these are the rows of a batch, wrap them in jaxsparse.SparseRows"
            )
            if is_bcoo(self._given[index]):
                raise ValueError(
                    f"The gradient at {self.name(index)} is a BCOO whose stored values have shape "
                    f"{shape}, but its {what} has shape {found}. For a BCOO parameter, give it that "
                    f"parameter's indices. {BCOO_FOR_DENSE}"
                )
            raise ValueError(
                f"The gradient at {self.name(index)} has shape {shape}, but its {what} has shape "
                f"{found}. {fix}; to add rows to a table and its state, use jaxsparse.grow."
            )

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """Returns a tree like the gradients that holds `leaves`."""
        return self._structure.unflatten(leaves)

    def as_updates(self, leaves: Iterable[Any]) -> Tree:
        """Builds the tree of updates that a transformation returns.

        Args:
            leaves: The update for each gradient, or `None` to pass the gradient through.

        Returns:
            A tree like the gradients. The update for a BCOO is a BCOO whose indices are zeros,
            because `optax.apply_updates` adds the indices to the parameter's along with the values.
        """

        def restore(given: Any, new: Any) -> Any:
            if isinstance(given, BCOO):
                return with_data(given, new, jnp.zeros_like(given.indices))
            return given if new is None else new

        return self.unflatten(map(restore, self._given, leaves))

    def _describe_mismatch(self, other: Tree, what: str) -> str:
        """Returns an error message that names the first place where `other` differs in structure."""
        pairs = jax.tree.flatten_with_path(other, is_leaf=is_leaf)[0]
        theirs = [path for path, leaf in pairs if leaf is not None]
        fix = "Give gradients the tree that tx.init was given, with None for a leaf that has none."
        for path, leaf in zip(self._paths, self.leaves, strict=True):
            if leaf is None or path in theirs:
                continue
            if path and path[:-1] in theirs:
                return (
                    f"The gradient at {_name(path[:-1])} is a container, where the {what} has an "
                    f"array. {_WRAP}"
                )
            return f"There is a gradient at {_name(path)}, but no {what}. {fix}"
        for path in theirs:
            if not any(path[: len(prefix)] == prefix for prefix in self._paths):
                return f"There is a {what} at {_name(path)}, but no gradient. {fix}"
        structure = jax.tree.structure(other, is_leaf=is_leaf)
        return f"The gradients' tree is {self._structure}, but the {what}'s is {structure}. {fix}"


def shape_of(leaf: Any) -> tuple[int, ...]:
    """Returns the shape of an array or of a BCOO's stored values, and `()` for what has no shape."""
    leaf = stored(leaf)
    return tuple(leaf.shape) if hasattr(leaf, "shape") else ()


def refuse_nnx_variables(state: Tree) -> None:
    """Raises a ValueError if `state` is an `nnx.Optimizer`'s, whose arrays are wrapped in variables."""
    # flax is optional, and no such variable can exist unless the user has imported it.
    wrapper: Any = getattr(sys.modules.get("flax.nnx"), "OptState", ())
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, wrapper))
    if any(isinstance(node, wrapper) for node in nodes):
        raise ValueError(
            "The state holds the variables of an nnx.Optimizer in place of arrays. Unwrap both the "
            "parameters and the state with nnx.as_pure, which older flax calls nnx.pure. Write the "
            "results back with nnx.update(model, params) and "
            "nnx.update(optimizer.opt_state, nnx.state(state))."
        )


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path) or "the root"


def _is_float0(leaf: object) -> bool:
    return getattr(leaf, "dtype", None) == jax.dtypes.float0
