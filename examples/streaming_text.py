"""Trains the text classifier on raw n-grams, which get rows as they arrive. Resumes from checkpoints."""

import functools
import pathlib
from typing import NamedTuple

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

# With one count for all rows, a row that turns up late would take too large a first step.
tx = optax.chain(
    jaxsparse.clip_by_global_norm(1.0), jaxsparse.adam(LEARNING_RATE, per_row_count=True)
)


class Texts(NamedTuple):
    """Holds texts as the 64-bit keys of their n-grams, and the number of each text's label."""

    keys: np.ndarray  # [examples, features, 2]
    present: np.ndarray  # False for padding, which has no reserved key.
    labels: np.ndarray


class Model(NamedTuple):
    """Holds everything that a step changes, which is also what a checkpoint saves."""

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


def train_epoch(model: Model, texts: Texts, epoch: int) -> Model:
    for picks, dropped in text_task.draws(len(texts.keys), texts.keys.shape[1], epoch):
        batch = Texts(texts.keys[picks], texts.present[picks] & ~dropped, texts.labels[picks])
        model = step(model, batch)
    return model


def accuracy(model: Model, texts: Texts) -> float:
    """Returns the share of texts that are labelled correctly, ignoring n-grams that have no row."""
    rows = np.where(texts.present, model.id_map.lookup(texts.keys), -1)
    return text_classifier.accuracy(model.params, Split(rows, texts.labels))


def main() -> None:
    parser = text_task.command_line(__doc__, "out/streaming_text.png")
    parser.add_argument("--rows", type=positive, default=2**17, help="default: %(default)s")
    parser.add_argument(
        "--min-count", type=positive, default=1, help="sightings before an n-gram gets a row"
    )
    parser.add_argument(
        "--checkpoints", type=pathlib.Path, default="out/streaming", help="default: %(default)s"
    )
    args, corpus, names = text_task.read(parser)
    train, test = (encode(split, names) for split in corpus)
    model = initial(len(names), jaxsparse.IdMap(args.rows, min_count=args.min_count))
    settings = {"--rows": args.rows, "--min-count": args.min_count, "labels": names}
    curve: list[float] = []
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(
        args.checkpoints.absolute(), options=options, item_handlers=ocp.StandardCheckpointHandler()
    ) as manager:
        if done := manager.latest_step():
            notes = manager.metadata(done).custom_metadata or {}
            if changed := [key for key in settings if notes.get(key) != settings[key]]:
                raise SystemExit(
                    f"error: the run in {args.checkpoints} had other {' and '.join(changed)}. "
                    "Give it the same ones, or start anew with another folder as --checkpoints."
                )
            model = manager.restore(done, args=ocp.args.StandardRestore(model))
            curve = notes["curve"]
            print(f"resumed after epoch {done}; --epochs includes the epochs that are done")
        for epoch in range(len(curve), args.epochs):
            model = train_epoch(model, train, epoch)
            curve.append(accuracy(model, test))
            notes = settings | {"curve": curve}
            manager.save(epoch + 1, args=ocp.args.StandardSave(model), custom_metadata=notes)
            manager.wait_until_finished()  # The next step overwrites the arrays.
            print(
                f"epoch {epoch + 1}: {curve[-1]:.1%}, with {model.id_map.size} n-grams held and "
                f"{model.id_map.evictions} evicted; saved"
            )
    print(f"held-out accuracy: {curve[-1]:.1%}")
    text_task.save_plot({f"IdMap({args.rows})": curve}, args.plot)


if __name__ == "__main__":
    main()
