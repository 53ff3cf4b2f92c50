"""Einsum, which is built as matrix products of two operands at a time."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, product
from recurro.ops.array import cast, iota, reduce, squeeze, transpose
from recurro.ops.builder import Tensor, common_shape, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.tensors.indexing import take

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True)
class Labelled:
    """A tensor with a label for each axis. An ellipsis stands for the labels ..., "-2", "-1"."""

    tensor: Tensor
    labels: tuple[str, ...]

    def size(self, label: str) -> Dim:
        return self.tensor.shape[self.labels.index(label)]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """Transposes and reshapes the tensor to have one axis for each group of labels."""
        ordered = transpose(self.tensor, (self.labels.index(label) for group in groups for label in group))
        return reshape(ordered, [product(map(self.size, group)) for group in groups])

    def summed_to(self, kept: Collection[str]) -> "Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        sums = reduce("add", cast(self.tensor, self.tensor.dtype.accumulated_as), axes, keep=False)
        return Labelled(sums, tuple(label for label in self.labels if label in kept))


@composite("einsum", onnx="Einsum")
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    terms, output = _parse(equation, (first, *others))
    terms = _without_broadcasts([_diagonal(term) for term in terms])
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        result = _contract(
            result, term, {*output, *(label for later in terms[position:] for label in later.labels)}
        )
    return cast(result.summed_to(output).arranged(*([label] for label in output)), first.dtype)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labelled], tuple[str, ...]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands) or not all(_TERM.fullmatch(text) for text in (*texts, right)):
        raise ModelError(f"equation: {equation!r:.80} is not an Einstein sum of {len(operands)} operands")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        terms.append(Labelled(x, _labels(text, x.rank - len(text.replace("...", "")))))
        if len(terms[-1].labels) != x.rank:
            raise ShapeError(f"equation: the term {text!r:.80} does not suit shape {x.guards.show(x.shape)}")
    uses = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label in uses if label.isalpha() and uses[label] == 1))
    output = _labels(right, sum(not label.isalpha() for label in uses))
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise ModelError(f"equation: the output of {equation!r:.80} repeats a label, or has a new one")
    return terms, output


def _labels(text: str, unnamed: int) -> tuple[str, ...]:
    head, ellipsis, tail = text.partition("...")
    return (*head, *map(str, range(-unnamed, 0) if ellipsis else ()), *tail)


def _diagonal(term: Labelled) -> Labelled:
    """Takes the diagonal of each repeated label, so that every label occurs once."""
    for label, count in Counter(term.labels).items():
        if count > 1:
            axes = sorted(range(len(term.labels)), key=lambda axis: term.labels[axis] != label)
            x = transpose(term.tensor, axes)
            if not all(x.guards.equal(size, x.shape[0]) for size in x.shape[:count]):
                raise ShapeError(
                    f"equation: shape {x.guards.show(term.tensor.shape)} has no diagonal {label}"
                )
            diagonal = take(x, [iota(x.builder, x.shape[0])] * count, 0)
            term = Labelled(diagonal, tuple(term.labels[axis] for axis in axes[count - 1 :]))
    return term


def _without_broadcasts(terms: Sequence[Labelled]) -> list[Labelled]:
    """Drops each axis of size 1 whose label is longer elsewhere."""
    guards = terms[0].tensor.guards
    result = []
    for term in terms:
        x, labels = term.tensor, list(term.labels)
        for label in term.labels:
            (size,) = common_shape(
                guards, *((other.size(label),) for other in terms if label in other.labels)
            )
            if not guards.equal(term.size(label), size):
                x = squeeze(x, labels.index(label))
                labels.remove(label)
        result.append(Labelled(x, tuple(labels)))
    return result


def _contract(a: Labelled, b: Labelled, kept: set[str]) -> Labelled:
    if a.tensor.known is not None and b.tensor.known is None:
        a, b = b, a  # Engines pack the right operand.
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    leading = [[label] for label in batch]
    y = a.arranged(*leading, rows, inner) @ b.arranged(*leading, inner, columns)
    return Labelled(
        reshape(y, [*map(a.size, batch + rows), *map(b.size, columns)]), (*batch, *rows, *columns)
    )
