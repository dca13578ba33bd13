"""Defines the suites. Each takes a number of rounds, and yields the results of its races."""

import dataclasses
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxsparse

from . import (
    floor,
    frameworks,
    id_maps,
    jax_steps,
    layers,
    machines,
    models,
    pooled_steps,
    readme_steps,
    scoring,
    torch_steps,
)
from .long_runs import long_runs
from .measure import Contender, Result, race_and_free
from .torch_long_runs import torch_long_runs
from .workloads import (
    BATCH_SWEEP,
    CAPACITY_SWEEP,
    HISTORY,
    MANY,
    MANY_SMALL,
    MANY_SMALL_ODD_WIDTHS,
    OTHER_SHAPES,
    POOLED,
    POOLED_ODD_WIDTHS,
    RANKING,
    RECSYS,
    SCORING,
    SHARDED,
    SIX,
    STREAM,
    TABLE_SWEEP,
    Batch,
    Features,
    Workload,
)
from .wrappers import wrappers

ON_CPU = jax.default_backend() == "cpu"
BACKENDS = ["native", "xla"] if ON_CPU and jaxsparse.cpu_backend() == "native" else ["xla"]


def _all_contenders(rule: str, workload: Workload, batches: list[Batch]) -> dict[str, Contender]:
    args, contenders = (rule, workload, batches), {}
    if rule != "rowwise_adagrad":
        contenders["torch"] = torch_steps.stock(*args)
    if rule != "adam" and torch_steps.HAS_FBGEMM:
        contenders["fbgemm"] = torch_steps.fbgemm(*args)
    contenders |= {on: jax_steps.lazy(*args, on) for on in BACKENDS}
    contenders["bridge"] = torch_steps.bridge(*args)
    if rule == "adam":
        contenders["bfloat16"] = jax_steps.lazy(*args, BACKENDS[0], jnp.bfloat16)
    if rule in jax_steps.DENSE:
        contenders["dense"] = jax_steps.dense(*args)
    if ON_CPU and floor.kernel():
        contenders["floor"] = floor.floor(*args)
    return contenders


def _pooled_race(
    rule: str, workload: Workload, paths: Iterable[str], rounds: int
) -> dict[str, Any]:
    """Races whole steps against torch for Adam, or else against FBGEMM if it is installed."""
    args, contenders = (rule, workload, workload.batches()), {}
    if rule == "adam":
        contenders["torch"] = pooled_steps.in_torch(*args, "torch")
    elif torch_steps.HAS_FBGEMM:
        contenders["fbgemm"] = pooled_steps.in_torch(*args, "fbgemm")
    contenders |= {path: pooled_steps.in_jax(*args, path) for path in paths}
    contenders["bridge"] = pooled_steps.in_torch(*args, "bridge")
    if ON_CPU and floor.kernel():
        contenders["floor"] = floor.floor(*args)
    return race_and_free(contenders, rounds)


def readme(rounds: int) -> Iterator[Result]:
    """Times the README's opening programs, before and after their diffs."""
    yield "readme in jax", "step", race_and_free(readme_steps.in_jax(), rounds)
    yield "readme in torch", "step", race_and_free(readme_steps.in_torch(), rounds)


def pooled(rounds: int) -> Iterator[Result]:
    """Races whole steps of row-wise Adagrad on the six pooled workloads."""
    paths = "one call", "two calls", "plain"
    for workload in POOLED:
        yield "pooled", workload.name, _pooled_race("rowwise_adagrad", workload, paths, rounds)


def pooled_adam(rounds: int) -> Iterator[Result]:
    """Races whole steps of Adam on the six pooled workloads."""
    for workload in POOLED:
        timings = _pooled_race("adam", workload, ["one call", "two calls"], max(rounds // 2, 1))
        yield "pooled adam", workload.name, timings


def _collection_races(
    group: str,
    workloads: Iterable[Features],
    rounds: int,
    build: Callable[[Features, layers.Inputs, str], Contender] = layers.collection,
) -> Iterator[Result]:
    """Races a collection, fused and with ordinary gradients, against FBGEMM if that is installed."""
    kinds = ["fbgemm", "fused", "grad"] if torch_steps.HAS_FBGEMM else ["grad", "fused"]
    kinds += ["jax", "loss"] * (build is layers.collection)
    for workload in workloads:
        inputs = layers.Inputs.of(workload)
        yield (
            group,
            workload.name,
            race_and_free({k: build(workload, inputs, k) for k in kinds}, rounds),
        )


def collection(rounds: int) -> Iterator[Result]:
    """Races `EmbeddingBagCollection` on the six pooled workloads."""
    return _collection_races("collection", map(Features.of, POOLED), rounds)


def many_tables(rounds: int) -> Iterator[Result]:
    """Races `EmbeddingBagCollection` on the many small tables of a recommender."""
    return _collection_races("many tables", MANY_SMALL, rounds)


def odd_widths(rounds: int) -> Iterator[Result]:
    """Repeats the races of `collection` and `many_tables` at widths that are no power of two."""
    yield from _collection_races("collection, odd widths", POOLED_ODD_WIDTHS, rounds)
    yield from _collection_races("many tables, odd widths", MANY_SMALL_ODD_WIDTHS, rounds)


def dlrm(rounds: int) -> Iterator[Result]:
    """Races a whole DLRM, whose MLPs cost the same whichever module holds its tables."""
    return _collection_races("DLRM", MANY_SMALL[0:3:2], rounds, layers.dlrm)


def scores(rounds: int) -> Iterator[Result]:
    """Races `Embedding.score` against torch's `Embedding` and `SparseAdam`."""
    for workload in SCORING:
        contenders = {kind: scoring.in_torch(workload, kind) for kind in ("torch", "fused", "grad")}
        yield "scores", workload.name, race_and_free(contenders, max(rounds // 2, 1))


def scores_in_jax(rounds: int) -> Iterator[Result]:
    """Races word2vec and BPR, written with plain indexing in JAX, against the same in torch."""
    for workload in (*SCORING, *RANKING):
        contenders = {"torch": scoring.in_torch(workload, "torch", against_jax=True)}
        contenders |= {way: scoring.in_jax(workload, way) for way in ("einsum", "multiply")}
        yield "scores in jax", workload.name, race_and_free(contenders, max(rounds // 2, 1))


def half_precision(rounds: int) -> Iterator[Result]:
    """Races whole steps of row-wise Adagrad on bfloat16 tables against the same on float32."""
    for workload in POOLED:
        args = "rowwise_adagrad", workload, workload.batches(), "one call"
        contenders = {dtype: pooled_steps.in_jax(*args, dtype) for dtype in ("float32", "bfloat16")}
        yield "half precision", workload.name, race_and_free(contenders, rounds)


def memory(rounds: int) -> Iterator[Result]:
    """Races a step with 100 MB of temporaries, without `keep_memory` and with it."""
    for name, keep in ("as glibc starts", False), ("after keep_memory", True):
        timings = machines.in_new_process(machines.large_temporaries, keep, max(rounds // 2, 1))
        faults = {contender: timing.pop("page_faults") for contender, timing in timings.items()}
        yield "large temporaries", name, timings
        yield "page faults in a step", name, faults


def threads(_: int) -> Iterator[Result]:
    """Measures a step under a container's CPU quota, and divided as for many cores."""
    if "native" not in BACKENDS:
        return
    for pool, quota in (2, None), (64, None), (64, 2):
        figures = machines.in_new_process(machines.processor_time, quota, PJRT_NPROC=str(pool))
        yield "CPU quota", f"{pool} threads, quota {quota or 'none'}", figures
    for name, figures in machines.in_new_process(machines.divided_work, 2, 16, 64).items():
        yield "simulated cores", name, figures


def shapes(rounds: int) -> Iterator[Result]:
    """Races whole steps of row-wise Adagrad on unusual widths, table counts and batch sizes."""
    for workload in OTHER_SHAPES:
        timings = _pooled_race(
            "rowwise_adagrad", workload, ["one call", "two calls"], max(rounds // 2, 1)
        )
        yield "pooled, other shapes", workload.name, timings


def options(rounds: int) -> Iterator[Result]:
    """Times the options of `embedding_bag`, and clipping in JAX and in the bridge."""
    args = "rowwise_adagrad", HISTORY, HISTORY.batches()
    paths = "one call", "offsets", "segments", "weighted", "clipped"
    yield (
        "pooled options",
        HISTORY.name,
        race_and_free({p: pooled_steps.in_jax(*args, p) for p in paths}, rounds),
    )
    contenders = {part: pooled_steps.clipping(part) for part in ("step", "clip")}
    yield "bridge clipping", "512 bags of 32", race_and_free(contenders, rounds)


def optimizers(rounds: int) -> Iterator[Result]:
    """Races each optimizer alone, with no lookup or gradient."""
    for workload in (*SIX, MANY):
        batches = workload.batches()
        for rule in jax_steps.LAZY:
            yield (
                rule,
                workload.name,
                race_and_free(_all_contenders(rule, workload, batches), rounds),
            )


def sweeps(rounds: int) -> Iterator[Result]:
    """Races Adam alone as the table grows, and as the batch grows."""
    for group, workloads in (("table sweep", TABLE_SWEEP), ("batch sweep", BATCH_SWEEP)):
        for workload in workloads:
            args = "adam", workload, workload.batches()
            contenders = {"torch": torch_steps.stock(*args)}
            contenders |= {on: jax_steps.lazy(*args, on) for on in BACKENDS}
            if group == "table sweep":
                contenders["dense"] = jax_steps.dense(*args)
            yield group, workload.name, race_and_free(contenders, max(rounds // 2, 1))


def training(rounds: int) -> Iterator[Result]:
    """Races whole steps of a recommender and of a text classifier."""
    batches = MANY.batches()
    kinds = ["torch", "bridge", *["fbgemm"] * torch_steps.HAS_FBGEMM]
    contenders = {kind: models.recommender_in_torch(batches, kind) for kind in kinds}
    contenders["jax"] = models.recommender_in_jax(batches)
    yield "whole step", "recommender", race_and_free(contenders, rounds)
    contenders = {kind: models.text_classifier(kind) for kind in kinds[:2]}
    yield "whole step", "text classifier", race_and_free(contenders, rounds)


def in_frameworks(rounds: int) -> Iterator[Result]:
    """Races jaxsparse against the dense Adam of Keras and of flax nnx."""
    for name, build in ("Keras fit", frameworks.keras_fit), ("nnx step", frameworks.nnx_step):
        yield (
            "frameworks",
            name,
            race_and_free({"own": build(False), "jaxsparse": build(True)}, rounds),
        )


def exact(rounds: int) -> Iterator[Result]:
    """Races exact AdamW against dense AdamW and against torch's SparseAdam."""
    batches = RECSYS.batches()
    contenders = {"torch": torch_steps.stock("adam", RECSYS, batches)}
    contenders |= {kind: jax_steps.adamw(RECSYS, batches, kind) for kind in (*BACKENDS, "dense")}
    yield "exact adamw", RECSYS.name, race_and_free(contenders, rounds)


def raw_ids(rounds: int) -> Iterator[Result]:
    """Times an id map's lookups, and what the map adds to a step."""
    for name, zipf in ("Zipf", True), ("uniform", False):
        workload = dataclasses.replace(STREAM, zipf=zipf)
        contenders = id_maps.lookups(workload, BACKENDS, torch_steps.HAS_FBGEMM)
        yield "id lookup", name, race_and_free(contenders, rounds)

    def with_and_without(workload: Workload, batches: list[Batch], on: str) -> dict[str, Any]:
        step = functools.partial(id_maps.streaming, workload, batches, on)
        return race_and_free({"rows": step(mapped=False), "raw ids": step(mapped=True)}, rounds)

    for on in BACKENDS:
        yield "id map step", on, with_and_without(STREAM, STREAM.batches(), on)
    # Every capacity gets the same batches, spread over its whole table as a map would spread them.
    first = CAPACITY_SWEEP[0].batches()
    for workload in CAPACITY_SWEEP:
        stride = workload.rows[0] // CAPACITY_SWEEP[0].rows[0]
        batches = [[x._replace(ids=x.ids * stride) for x in batch] for batch in first]
        yield "capacity sweep", workload.name, with_and_without(workload, batches, BACKENDS[0])


def raw_ids_in_torch(rounds: int) -> Iterator[Result]:
    """Times what an id map adds to a step in torch."""
    for name, fused in ("with .grad", False), ("fused", True):
        step = functools.partial(id_maps.streaming_in_torch, STREAM, STREAM.batches(), fused)
        contenders = {"rows": step(mapped=False), "raw ids": step(mapped=True)}
        yield "id map step in torch", name, race_and_free(contenders, rounds)


def scaling(_: int) -> Iterator[Result]:
    """Times a sharded step on virtual devices, in a process of its own."""
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.scaling"], text=True)
    yield "devices", SHARDED.name, json.loads(output.splitlines()[-1])


SUITES: dict[str, Callable[[int], Iterator[Result]]] = {
    suite.__name__: suite
    for suite in (
        readme,
        pooled,
        pooled_adam,
        collection,
        many_tables,
        odd_widths,
        dlrm,
        scores,
        scores_in_jax,
        half_precision,
        memory,
        threads,
        shapes,
        options,
        optimizers,
        sweeps,
        training,
        in_frameworks,
        exact,
        raw_ids,
        raw_ids_in_torch,
        long_runs,
        torch_long_runs,
        wrappers,
        scaling,
    )
}
