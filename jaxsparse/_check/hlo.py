"""Reading the text of a compiled XLA program, which is the only form that JAX gives of it."""

import re
from typing import NamedTuple

from .sizes import Shape

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)((?:, .*)?)$")
_NAME = re.compile(r"%([\w.\-]+)")


class Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def shape(self) -> Shape:
        """That of its first result."""
        return _numbers(self.type.partition("[")[2].partition("]")[0])

    @property
    def primitive(self) -> str:
        """The JAX primitive that it came from, if it says."""
        return self.attribute("op_name").rpartition("/")[2]

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name}=("[^"]*"|\{{[^}}]*\}}|[^, ]*)', self.attributes)
        return found[1].strip('"') if found else ""

    def numbers(self, name: str) -> Shape:
        return _numbers(self.attribute(name))

    def called(self, *names: str) -> list[str]:
        return [x for name in names for x in _NAME.findall(self.attribute(name))]

    def aliases(self) -> dict[int | None, int]:
        """For a custom call, the operand that each result overwrites. None is a lone result."""
        pairs = re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", self.attributes)
        return {int(result) if result else None: int(operand) for result, operand in pairs}


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: str


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str
    overwritten: set[int]  # The parameters whose buffers hold results.


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    name = entry = ""
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            computations[name].instructions.append(Instruction(*found.groups()[1:]))
            if found[1]:
                computations[name] = computations[name]._replace(root=found[2])
        elif found := _COMPUTATION.match(line):
            name = found[2]
            computations[name], entry = Computation([], ""), name if found[1] else entry
    aliased = re.findall(r"\((\d+), \{\}, \w+-alias\)", text.partition("\n")[0])
    return Module(computations, entry, set(map(int, aliased)))


def _numbers(text: str) -> Shape:
    return tuple(map(int, re.findall(r"\d+", text)))
