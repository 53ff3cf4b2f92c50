"""Makes the source graph of another source's derivative, which is then a program like any other."""

from typing import NamedTuple

from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import Source, TensorInfo

_WORDS = ("vjp", "jvp")


class Derivation(NamedTuple):
    """The attributes of a `Differential`."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    forward: bool

    def key(self, of: str) -> str:
        """Names this derivative of the source that `of` names."""
        inputs, outputs = (",".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"{_WORDS[self.forward]} {inputs} {outputs} {of}"


def parsed(key: str) -> tuple[Derivation, str] | None:
    """What `Derivation.key` was given, or None for any other key."""
    if (words := key.split(maxsplit=3))[0] not in _WORDS:
        return None
    inputs, outputs = (tuple(map(int, side.split(","))) for side in words[1:3])
    return Derivation(inputs, outputs, words[0] == _WORDS[True]), words[3]


def derived_source(source: Source, how: Derivation) -> Source:
    """It takes the source's inputs, and then the vectors."""
    sides = [source.inputs[n] for n in how.inputs], [source.outputs[n] for n in how.outputs]
    taken, given = (
        [
            TensorInfo(f"the {'tangent' if how.forward else 'gradient'} of {x.name}", x.dtype, None)
            for x in side
        ]
        for side in (sides if how.forward else reversed(sides))
    )
    inputs, outputs = (tuple(Value(name=x.name) for x in side) for side in ((*source.inputs, *taken), given))
    node = Node("derivative", inputs, outputs, how._asdict(), (source.graph.copied(),))
    graph = IRGraph(inputs, (node,), outputs)
    graph.number_sources()
    return Source(graph, (*source.inputs, *taken), tuple(given))
