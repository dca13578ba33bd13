"""Parses the text of a compiled XLA program, which is the only form in which JAX exposes it."""

import re
from typing import NamedTuple

from .sizes import Shape

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)((?:, .*)?)$")
_NAME = re.compile(r"%([\w.\-]+)")


class Instruction(NamedTuple):
    """Holds the parts of one line of HLO: `%name = type opcode(arguments), attributes`."""

    name: str
    type: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        """Returns the names of the instructions whose results are the operands."""
        return _NAME.findall(self.arguments)

    @property
    def shape(self) -> Shape:
        """Returns the shape of the first result."""
        return _numbers(self.type.partition("[")[2].partition("]")[0])

    @property
    def primitive(self) -> str:
        """Returns the JAX primitive that the instruction came from, or "" if none is recorded."""
        return self.attribute("op_name").rpartition("/")[2]

    def attribute(self, name: str) -> str:
        """Returns an attribute's text without quotes, or "" if it is absent."""
        found = re.search(rf'\b{name}=("[^"]*"|\{{[^}}]*\}}|[^, ]*)', self.attributes)
        return found[1].strip('"') if found else ""

    def numbers(self, name: str) -> Shape:
        """Returns the integers in an attribute."""
        return _numbers(self.attribute(name))

    def called(self, *names: str) -> list[str]:
        """Returns the names of the computations that the given attributes refer to."""
        return [x for name in names for x in _NAME.findall(self.attribute(name))]

    def aliases(self) -> dict[int | None, int]:
        """Maps each result of a custom call to the operand that it overwrites.

        The key is the result's position in the tuple, or `None` if the result is not a tuple.
        """
        pairs = re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", self.attributes)
        return {int(result) if result else None: int(operand) for result, operand in pairs}


class Computation(NamedTuple):
    """Holds the instructions of one computation, and the name of the one that is its result."""

    instructions: list[Instruction]
    root: str


class Module(NamedTuple):
    """Holds a compiled program.

    Attributes:
        computations: Every computation, by name.
        entry: The name of the main computation.
        overwritten: The numbers of the parameters whose buffers are reused for results.
    """

    computations: dict[str, Computation]
    entry: str
    overwritten: set[int]


def parse(text: str) -> Module:
    """Parses the result of `Compiled.as_text()`, skipping the lines that it does not recognise."""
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
