"""Trains the text classifier on raw n-grams, which get rows as they arrive.

The table doubles whenever it fills. Each epoch saves the rows that it changed, and a run resumes from
those checkpoints.
"""

import functools
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxsparse
import text_classifier
from common import text_task
from common.options import positive
from common.text_files import Example
from common.text_task import LEARNING_RATE, Split
from text_classifier import Params

FULL = 0.8  # Up to this share of its capacity, a map evicts next to no ids.

# With one count for all rows, a row that turns up late would take too large a first step.
adam = jaxsparse.adam(LEARNING_RATE, per_row_count=True)
tx = jaxsparse.track_changes(optax.chain(jaxsparse.clip_by_global_norm(1.0), adam))


class Texts(NamedTuple):
    """Holds texts as the 64-bit keys of their n-grams, and the number of each text's label."""

    keys: np.ndarray  # [examples, features, 2]
    present: np.ndarray  # False for padding, which has no reserved key.
    labels: np.ndarray


class Model(NamedTuple):
    """Holds everything that a step changes."""

    params: Params
    state: optax.OptState
    id_map: jaxsparse.IdMap


def encode(examples: list[Example], names: list[str]) -> Texts:
    grams = [text_task.ngrams(text) for text, _ in examples]
    lengths = np.array(list(map(len, grams)))
    present = np.arange(lengths.max()) < lengths[:, None]
    keys = np.zeros((*present.shape, 2), np.uint32)
    keys[present] = jaxsparse.encode_ids([gram for text in grams for gram in text])
    return Texts(keys, present, text_task.label_numbers(examples, names))


def initial(classes: int, id_map: jaxsparse.IdMap) -> Model:
    params = text_classifier.initial(classes, id_map.capacity)
    return Model(params, tx.init(params), id_map)


@functools.partial(jax.jit, donate_argnums=0)
def step(model: Model, batch: Texts) -> Model:
    """Gives new n-grams rows, clears those rows' weights and state, and trains on the batch."""
    rows, fresh, id_map = model.id_map.assign(batch.keys, batch.present)
    fresh_rows = {"table": fresh, "head": None, "bias": None}
    params, state = jaxsparse.reset_rows(tx, model.params, model.state, fresh_rows, 0.0)
    mapped = Split(rows, batch.labels)  # type: ignore[arg-type]
    grads = jaxsparse.grad(text_classifier.loss)(params, mapped)
    updates, state = tx.update(grads, state, params)
    return Model(optax.apply_updates(params, updates), state, id_map)


def with_room_for(model: Model, count: int, max_rows: int) -> Model:
    """Doubles the map and the table until `count` more n-grams fit, but not beyond `max_rows`."""
    rows = model.id_map.capacity
    # A map that grows by less than half may have no room for its ids, so the last growth is longer.
    while 1.5 * rows <= max_rows and int(model.id_map.size) + count > FULL * rows:
        rows = 2 * rows if 3 * rows <= max_rows else max_rows
    if rows == model.id_map.capacity:
        return model
    id_map, old_rows = model.id_map.resize(rows)
    moved = {"table": old_rows, "head": None, "bias": None}
    return Model(*jaxsparse.select_rows(tx, model.params, model.state, moved), id_map)


def train_epoch(model: Model, texts: Texts, epoch: int, max_rows: int = 0) -> Model:
    """Trains on each text once, growing the table as needed up to `max_rows`, or by default never."""
    for picks, dropped in text_task.draws(len(texts.keys), texts.keys.shape[1], epoch):
        batch = Texts(texts.keys[picks], texts.present[picks] & ~dropped, texts.labels[picks])
        model = step(with_room_for(model, int(batch.present.sum()), max_rows), batch)
    return model


def accuracy(model: Model, texts: Texts) -> float:
    """Returns the share of texts that are labelled correctly, ignoring n-grams that have no row."""
    rows = np.where(texts.present, model.id_map.lookup(texts.keys), -1)
    return text_classifier.accuracy(model.params, Split(rows, texts.labels))


def checkpoints_in(folder: pathlib.Path) -> ocp.CheckpointManager:
    """Opens a run's checkpoints. All are kept, since each holds only what changed after the last."""
    options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
    handlers = {name: ocp.StandardCheckpointHandler() for name in ("changes", "id_map")}
    return ocp.CheckpointManager(folder.absolute(), options=options, item_handlers=handlers)


def save(manager: ocp.CheckpointManager, model: Model, notes: dict[str, Any]) -> tuple[Model, int]:
    """Saves the rows that have changed, and the whole map, which is tiny beside the table.

    Returns:
        The model to carry on with, and the number of bytes in the changes.
    """
    changes, state = jaxsparse.take_changes(tx, model.params, model.state)
    items = ocp.args.Composite(
        changes=ocp.args.StandardSave(changes), id_map=ocp.args.StandardSave(model.id_map)
    )
    notes = notes | {"capacity": model.id_map.capacity}
    manager.save(len(notes["curve"]), args=items, custom_metadata=notes)
    manager.wait_until_finished()  # The next step overwrites the map.
    return model._replace(state=state), sum(x.nbytes for x in changes.values())


def resume(
    manager: ocp.CheckpointManager, model: Model, settings: dict[str, Any]
) -> tuple[Model, list[float]]:
    """Applies every saved set of changes to a new model, and returns it with its accuracy by epoch.

    Raises:
        ValueError: If the saved run had other `settings`, or one of its checkpoints is missing.
    """
    saved_notes = {
        x: manager.metadata(x).custom_metadata or {} for x in sorted(manager.all_steps())
    }
    last, notes = saved_notes.popitem()
    if "curve" not in notes:
        raise ValueError("It holds the checkpoints of another program.")
    if changed := [key for key in settings if notes.get(key) != settings[key]]:
        raise ValueError(f"It had other {' and '.join(changed)}. Give it the same ones.")
    empty = jaxsparse.IdMap(
        notes.get("capacity") or notes["--rows"], min_count=notes["--min-count"]
    )
    if "capacity" not in notes:
        return restore_whole(manager, last, initial(len(notes["labels"]), empty)), notes["curve"]
    params, state = model.params, model.state
    for epoch in [*(x for x, others in saved_notes.items() if "capacity" in others), last]:
        saved = manager.restore(epoch, args=ocp.args.Composite(changes=ocp.args.StandardRestore()))
        params, state = jaxsparse.apply_changes(tx, params, state, saved["changes"])
    saved = manager.restore(last, args=ocp.args.Composite(id_map=ocp.args.StandardRestore(empty)))
    return Model(params, state, saved["id_map"]), notes["curve"]


def restore_whole(manager: ocp.CheckpointManager, epoch: int, new: Model) -> Model:
    """Opens a checkpoint of version 0.2.0, which holds a whole model whose changes were not tracked."""
    tracked: Any = new.state
    path = manager.directory / str(epoch) / "default"
    old = ocp.StandardCheckpointer().restore(path, new._replace(state=tracked.inner_state))
    return old._replace(state=tracked._replace(inner_state=old.state))


def main() -> None:
    parser = text_task.command_line(__doc__, "out/streaming_text.png")
    parser.add_argument(
        "--rows",
        type=positive,
        default=2**17,
        help="the length at which the table stops growing and n-grams are evicted (default: %(default)s)",
    )
    parser.add_argument(
        "--first-rows", type=positive, default=2**14, help="at the start (default: %(default)s)"
    )
    parser.add_argument(
        "--min-count", type=positive, default=1, help="sightings before an n-gram gets a row"
    )
    parser.add_argument(
        "--checkpoints", type=pathlib.Path, default="out/streaming", help="default: %(default)s"
    )
    args, corpus, names = text_task.read(parser)
    train, test = (encode(split, names) for split in corpus)
    first_rows = args.first_rows if 2 * args.first_rows <= args.rows else args.rows
    model = initial(len(names), jaxsparse.IdMap(first_rows, min_count=args.min_count))
    settings = {"--min-count": args.min_count, "labels": names}
    curve: list[float] = []
    with checkpoints_in(args.checkpoints) as manager:
        if manager.all_steps():
            try:
                model, curve = resume(manager, model, settings)
            except ValueError as error:
                raise SystemExit(
                    f"error: cannot resume the run in {args.checkpoints}. {error} To start anew, name "
                    "another folder as --checkpoints."
                ) from None
            print(f"resumed after epoch {len(curve)}; --epochs includes the epochs that are done")
        for epoch in range(len(curve), args.epochs):
            model = train_epoch(model, train, epoch, args.rows)
            curve.append(accuracy(model, test))
            model, size = save(manager, model, settings | {"curve": curve})
            id_map, whole = model.id_map, sum(x.nbytes for x in jax.tree.leaves(model[:2]))
            print(
                f"epoch {epoch + 1}: {curve[-1]:.1%}, with {id_map.size} n-grams held and "
                f"{id_map.evictions} evicted, in {id_map.capacity} rows; saved {size / whole:.0%} of "
                f"{whole / 1e6:.1f} MB"
            )
    print(f"held-out accuracy: {curve[-1]:.1%}")
    text_task.save_plot({f"IdMap({model.id_map.capacity})": curve}, args.plot)


if __name__ == "__main__":
    main()
