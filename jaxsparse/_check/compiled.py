"""Following each argument's buffer through the compiled program, to find the passes over it.

Shapes would not do: an output layer or a batch may be as large as a table, and be none.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from . import hlo
from .hlo import Instruction
from .sizes import Shape, spans_rows


@dataclasses.dataclass
class Buffer:
    """What becomes of one parameter of the program, on one device."""

    shape: Shape
    overwritten: bool
    on_kernels: bool = False
    stores: list[Instruction] = dataclasses.field(
        default_factory=list
    )  # Each fills an array like it.
    reads: list[Instruction] = dataclasses.field(default_factory=list)  # Each reads all of it.


class _Source(NamedTuple):
    """A parameter that an array comes from."""

    parameter: int
    # In a fusion, the first instruction to compute on it. That costs nothing if only a lookup follows.
    pending: Instruction | None = None


_Value: TypeAlias = "frozenset[_Source] | tuple[_Value, ...]"
_NOTHING: frozenset[_Source] = frozenset()

_FREE = {"bitcast", "opt-barrier", "add-dependency"}
_WRITES = {"scatter", "dynamic-update-slice"}
_PIECES = {"gather", "dynamic-slice", "slice"}
_REDUCTIONS = {"reduce", "reduce-window", "dot", "convolution", "broadcast", "fft", "sort"}


def buffers(text: str) -> list[Buffer]:
    module = hlo.parse(text)
    entry = module.computations[module.entry].instructions
    shapes = {int(x.arguments): x.shape for x in entry if x.opcode == "parameter"}
    found = [Buffer(shapes[i], i in module.overwritten) for i in range(len(shapes))]
    inputs = [frozenset([_Source(i)] if x.shape else []) for i, x in enumerate(found)]
    _Walk(module, found, fused=False).run(module.entry, inputs)
    return found


@dataclasses.dataclass(frozen=True)
class _Walk:
    module: hlo.Module
    buffers: list[Buffer]
    fused: bool

    def run(self, name: str, inputs: Sequence[_Value]) -> _Value:
        computation = self.module.computations[name]
        values: dict[str, _Value] = {}
        for x in computation.instructions:
            if x.opcode == "parameter":
                values[x.name] = inputs[int(x.arguments)]
            else:
                value = self._step(x, [values.get(operand, _NOTHING) for operand in x.operands])
                values[x.name] = value if self.fused else self._stored(value)
        return values[computation.root]

    def _step(self, x: Instruction, inputs: list[_Value]) -> _Value:
        if not (sources := _flat(tuple(inputs))):
            return _NOTHING
        if x.opcode == "tuple":
            return tuple(inputs)
        if x.opcode == "get-tuple-element":
            return inputs[0][x.numbers("index")[0]] if isinstance(inputs[0], tuple) else inputs[0]
        if x.opcode in _FREE | _WRITES or (x.opcode == "reshape" and self.fused):
            return inputs[0]
        if x.opcode == "fusion":
            return dataclasses.replace(self, fused=True).run(x.called("calls")[0], inputs)
        if x.opcode in ("call", "while"):
            return self.run(x.called("body", "to_apply")[0], inputs)
        if x.opcode == "conditional":
            names = x.called("branch_computations", "true_computation", "false_computation")
            return _union([self.run(name, [y]) for name, y in zip(names, inputs[1:], strict=True)])
        if x.attribute("custom_call_target").startswith("jaxsparse"):
            return self._kernel(x, inputs)
        if x.opcode in _REDUCTIONS or x.opcode == "custom-call":
            for source in sources:
                self.buffers[source.parameter].reads.append(x)
            return _NOTHING
        if x.opcode in _PIECES:
            window = x.numbers("slice_sizes") or x.shape
            tables = ((s, self.buffers[s.parameter].shape) for s in _flat(inputs[0]))
            sources = frozenset(s for s, shape in tables if spans_rows(window, shape))
        return frozenset(_Source(s.parameter, s.pending or x) for s in sources)

    def _kernel(self, x: Instruction, inputs: list[_Value]) -> _Value:
        for source in _flat(tuple(inputs)):
            self.buffers[source.parameter].on_kernels = True
        results = {result: inputs[operand] for result, operand in x.aliases().items()}
        return results.get(None, tuple(results.get(i, _NOTHING) for i in range(x.type.count("["))))

    def _stored(self, value: _Value) -> _Value:
        if isinstance(value, tuple):
            return tuple(map(self._stored, value))
        for source in value:
            if source.pending:
                self.buffers[source.parameter].stores.append(source.pending)
        return frozenset(_Source(source.parameter) for source in value)


def _flat(value: _Value) -> frozenset[_Source]:
    return _NOTHING.union(*map(_flat, value)) if isinstance(value, tuple) else value


def _union(values: Sequence[_Value]) -> _Value:
    if tuples := [value for value in values if isinstance(value, tuple)]:
        return tuple(map(_union, zip(*tuples, strict=True)))
    return _flat(tuple(values))
