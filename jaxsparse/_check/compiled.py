"""Answers the question: which passes does the compiled program make over each argument's buffer?

It follows each parameter through the instructions of XLA's output. Looking for table-sized shapes would
not do, because an output layer or a batch may be as large as a table.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from . import hlo
from .hlo import Instruction
from .sizes import Shape, spans_rows


@dataclasses.dataclass
class Buffer:
    """Holds what happens to one parameter of the compiled program, on one device.

    Attributes:
        shape: The parameter's shape on that device.
        overwritten: Whether a result of the program reuses the parameter's buffer.
        on_kernels: Whether one of this package's kernels takes the parameter.
        kernel_writes: Whether one of those kernels writes to the parameter.
        stores: The instructions that materialize a table-sized array from the parameter.
        reads: The instructions that read all of the parameter, such as reductions.
    """

    shape: Shape
    overwritten: bool
    on_kernels: bool = False
    kernel_writes: bool = False
    stores: list[Instruction] = dataclasses.field(default_factory=list)
    reads: list[Instruction] = dataclasses.field(default_factory=list)


class _Source(NamedTuple):
    """Names a parameter of which an array is a table-sized function.

    Attributes:
        parameter: The parameter's number.
        pending: The first instruction that computed on the parameter since it was last materialized.
            Inside a fusion that costs nothing if only a lookup follows, so it is recorded only once its
            result leaves the fusion.
    """

    parameter: int
    pending: Instruction | None = None


# The sources of an array, or of each member of a tuple.
_Value: TypeAlias = "frozenset[_Source] | tuple[_Value, ...]"
_NOTHING: frozenset[_Source] = frozenset()

# These are classes of HLO opcodes. `_FREE` and `_WRITES` return their first operand's buffer.
_FREE = {"bitcast", "opt-barrier", "add-dependency"}
_WRITES = {"scatter", "dynamic-update-slice"}
_PIECES = {"gather", "dynamic-slice", "slice"}
_REDUCTIONS = {"reduce", "reduce-window", "dot", "convolution", "broadcast", "fft", "sort"}
_FLIPS = {"negate", "not", "convert", "copy", "bitcast", "parameter", "tuple", "get-tuple-element"}


def buffers(text: str) -> list[Buffer]:
    """Returns a `Buffer` for each parameter, in order, given the text of a compiled program."""
    module = hlo.parse(text)
    entry = module.computations[module.entry].instructions
    shapes = {int(x.arguments): x.shape for x in entry if x.opcode == "parameter"}
    found = [Buffer(shapes[i], i in module.overwritten) for i in range(len(shapes))]
    inputs = [frozenset([_Source(i)] if x.shape else []) for i, x in enumerate(found)]
    _Walk(module, found, fused=False).run(module.entry, inputs)
    return found


@dataclasses.dataclass(frozen=True)
class _Walk:
    """Follows the parameters through one computation, which is a fusion's if `fused` is set."""

    module: hlo.Module
    buffers: list[Buffer]
    fused: bool

    def run(self, name: str, inputs: Sequence[_Value]) -> _Value:
        """Walks the named computation, and returns the sources of its result."""
        computation = self.module.computations[name]
        values: dict[str, _Value] = {}
        for x in computation.instructions:
            if x.opcode == "parameter":
                values[x.name] = inputs[int(x.arguments)]
            else:
                value = self._step(x, [values.get(operand, _NOTHING) for operand in x.operands])
                values[x.name] = value if self.fused else self._materialized(value)
        return values[computation.root]

    def _step(self, x: Instruction, inputs: list[_Value]) -> _Value:
        """Returns the sources of one instruction's result, and records whole reads."""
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
        if x.opcode == "while" and self._only_flips(x.called("body")[0]):
            return inputs[0]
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

    def _only_flips(self, name: str) -> bool:
        """Returns whether a computation does nothing but negate its operands.

        That identifies the body of the loop in `_autodiff/ordering.py`, which never runs. A table passes
        through that loop if the loss returns it, as a loss does that calls `nnx.jit` or `nnx.remat`.
        """
        return all(
            self._only_flips(x.called("calls", "to_apply")[0])
            if x.opcode in ("fusion", "call")
            else x.opcode in _FLIPS
            for x in self.module.computations[name].instructions
        )

    def _kernel(self, x: Instruction, inputs: list[_Value]) -> _Value:
        """Marks a kernel's operands, and passes their sources on to the results that overwrite them."""
        for source in _flat(tuple(inputs)):
            self.buffers[source.parameter].on_kernels = True
        results = {result: inputs[operand] for result, operand in x.aliases().items()}
        for source in _flat(tuple(results.values())):
            self.buffers[source.parameter].kernel_writes = True
        return results.get(None, tuple(results.get(i, _NOTHING) for i in range(x.type.count("["))))

    def _materialized(self, value: _Value) -> _Value:
        """Records the pending instructions of a value that is written to memory, and clears them."""
        if isinstance(value, tuple):
            return tuple(map(self._materialized, value))
        for source in value:
            if source.pending:
                self.buffers[source.parameter].stores.append(source.pending)
        return frozenset(_Source(source.parameter) for source in value)


def _flat(value: _Value) -> frozenset[_Source]:
    """Returns the sources of all members of a nested tuple."""
    return _NOTHING.union(*map(_flat, value)) if isinstance(value, tuple) else value


def _union(values: Sequence[_Value]) -> _Value:
    """Merges the results of a conditional's branches, member by member."""
    if tuples := [value for value in values if isinstance(value, tuple)]:
        return tuple(map(_union, zip(*tuples, strict=True)))
    return _flat(tuple(values))
