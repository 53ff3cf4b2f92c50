"""Describes the passes of a trainable layer as plain data, which the disk cache holds in place of graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from recurro.compiler.variants.key import VariantKey
from recurro.ir.dims import Dim, Symbol
from recurro.ir.signature import Port, Signature

#: An inference pass takes the inputs, and gives the outputs. A forward pass also gives the saved values. A
#: backward pass takes the inputs, the outputs, the saved values and some outputs' gradients, and
#: gives the inputs' gradients.
PassKind: TypeAlias = Literal["inference", "forward", "backward"]


class Differentiation(NamedTuple):
    """The choices that shape a layer's passes."""

    #: The positions of the inputs that get gradients.
    wrt: tuple[int, ...]
    #: Whether scans save only their states, and compute their gates again in the backward pass.
    recompute: bool = False
    #: Whether a gradient has the dtype that arithmetic on its tensor uses, and not the tensor's own.
    wide_gradients: bool = False
    #: The positions of the inputs that a job's `setup` packs once, so that calls need not.
    steady: Sequence[int] = ()
    #: Whether the outputs that the backward pass needs are also saved, so that the caller may write to them.
    copies_outputs: bool = False


@dataclass(frozen=True, eq=False)
class Derivative:
    """What the passes for one kind of shapes have in common: the layer's signature, and what is `saved`."""

    key: VariantKey
    signature: Signature
    saved: tuple[Port, ...]
    #: The names of the symbols that count the steps of a scan.
    lengths: tuple[str, ...]
    #: Those among them that count the steps of all rows, if the code is to be tuned to the batch by them.
    entries: tuple[str, ...]
    #: The names of those that size neither the first input nor a state's rows, as a memory's length does.
    memories: tuple[str, ...]
    #: The result of `unreached` for no output, and for each float output alone.
    unreached_by: Mapping[tuple[int, ...], frozenset[int]]
    #: Names the forward graph, so that passes which save different values are never mixed.
    digest: str

    def unreached(self, seeded: tuple[int, ...]) -> frozenset[int]:
        """The positions of the inputs whose gradients are zero because only these outputs have any."""
        return self.unreached_by[()].intersection(*(self.unreached_by[n,] for n in seeded))


class PassName(NamedTuple):
    """Tells one pass of a derivative from the others."""

    kind: PassKind
    #: The outputs that have gradients, or None for all the floats.
    seeded: tuple[int, ...] | None
    #: The dims that take the place of some of the derivative's symbols.
    dims: tuple[tuple[Symbol, Dim], ...]
    #: The likely value of each symbol that is then left, which a symbol's text does not show.
    likely: tuple[int | None, ...]


@dataclass(frozen=True)
class PassInterface:
    """The signature of one pass on row-major arrays. It never looks at the inputs at `unread`.

    Its graph, which `digest` names, was built while its symbols had the values `key.hints`.
    """

    key: VariantKey
    signature: Signature
    unread: frozenset[int]
    digest: str
