"""Writes `<version>.tar.xz` beside this file, for test_stored.py to open in later versions.

Run `python -m tests.stored.write` once for each release, with that release installed. Each run is
saved part of the way through and then finished without loading anything, which gives the numbers
that a resumed run must reach.
"""

import pathlib
import pickle
import tarfile
import tempfile

import jax
import numpy as np
import orbax.checkpoint as ocp
import torch

import jaxsparse
import jaxsparse_torch
from tests.stored import runs, torch_runs


def write_jax(folder):
    saved, expected = {}, {}
    for name, build in runs.TRANSFORMATIONS.items():
        params = runs.initial_params()
        saved[name] = runs.train(name, params, build().init(params), runs.BEFORE)
        expected[name] = runs.finish(name, *saved[name])
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(saved[name]))
    for name, build in runs.ID_MAPS.items():
        saved[name], _ = runs.assign(build(), runs.STEPS_BEFORE)
        _, expected[name] = runs.assign(saved[name], runs.STEPS_AFTER)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(saved[name]))
    expected["keys"] = jaxsparse.encode_ids(runs.raw_ids(1))
    for name, value in runs.sparse_values().items():
        # orbax saves the leaves of a SparseRows, but cannot restore their index dtype.
        saved[name], expected[name] = (value.indices, value.values), runs.step_on(value)
        leaves, treedef = jax.tree.flatten(value)
        for suffix, part in {"": value, ".leaves": leaves, ".treedef": treedef}.items():
            (folder / f"{name}{suffix}.pickle").write_bytes(pickle.dumps(part))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in saved.items():
            checkpointer.save(folder / f"{name}.orbax", {"saved": tree})
    for marker in folder.glob("*.orbax/commit_success.txt"):
        marker.write_text("")  # It names the temporary folder.
    np.savez(folder / "expected.npz", **expected)


def write_torch(folder):
    expected = {}
    for name, build in torch_runs.OPTIMIZERS.items():
        model = torch_runs.initial_model()
        optimizer = build(model)
        # Unattached, ExactAdamW's state_dict leaves rows behind.
        torch_runs.train(model, optimizer, runs.BEFORE)
        torch.save((model.state_dict(), optimizer.state_dict()), folder / f"{name}.state_dict.pt")
        torch.save((model, optimizer), folder / f"{name}.whole.pt")
        expected[name] = torch_runs.finish(model, optimizer)
    model = torch_runs.initial_model()
    optimizer = torch_runs.OPTIMIZERS["ExactAdamW"](model)
    optimizer.attach(model)
    torch_runs.train(model, optimizer, runs.BEFORE)
    torch.save((model, optimizer), folder / "attached.whole.pt")
    expected["attached"] = torch_runs.finish(model, optimizer)
    np.savez(folder / "expected.npz", **expected)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    path = pathlib.Path(__file__).with_name(f"{jaxsparse.__version__}.tar.xz")
    with tempfile.TemporaryDirectory() as work, tarfile.open(path, "x:xz") as archive:
        for package, write in (jaxsparse, write_jax), (jaxsparse_torch, write_torch):
            folder = pathlib.Path(work, package.__name__)
            folder.mkdir()
            write(folder)
            public = {name: getattr(package, name) for name in package.__all__}
            (folder / "public.pickle").write_bytes(pickle.dumps(public))
            archive.add(folder, folder.name, filter=without_owner)


if __name__ == "__main__":
    main()
