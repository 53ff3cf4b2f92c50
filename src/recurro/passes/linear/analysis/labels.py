"""Names the axes of tensors as einsum does, so that transposes and reshapes make no difference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from recurro.ir.dims import Dim, product


@dataclass(eq=False)
class Label:
    """An index that runs over `size` values, or that stays at the one numbered `fixed`.

    A reshape may show that it is really two, a coarse and a fine one. Those are then its `parts`.
    """

    size: Dim
    fixed: int | None = None
    parts: tuple["Label", ...] = ()


#: The labels of a tensor's elements in row-major order. An axis may have several, and one of size 1 has none.
Labels: TypeAlias = tuple[Label, ...]


def fresh(shape: Iterable[Dim]) -> Labels:
    return tuple(Label(size) for size in shape if size != 1)


def atoms(labels: Iterable[Label]) -> Labels:
    """The labels, with each that has been split replaced by its parts."""
    return tuple(atom for label in labels for atom in (atoms(label.parts) if label.parts else (label,)))


def size_of(labels: Iterable[Label]) -> Dim:
    return product(label.size for label in labels)


def by_axis(labels: Labels, shape: Sequence[Dim]) -> list[Labels] | None:
    """The labels of each axis of `shape`, splitting those that span two. It is None if they do not divide."""
    pending, axes = list(reversed(atoms(labels))), []
    for size in shape:
        own = []
        while size != 1:
            if not pending:
                return None
            label = pending.pop()
            if _divides(label.size, size):
                own.append(label)
                size //= label.size
            elif _divides(size, label.size):
                label.parts = Label(size), Label(label.size // size)
                pending += reversed(label.parts)
            else:
                return None
        axes.append(tuple(own))
    return axes


def align(first: Labels, second: Labels) -> bool:
    """Splits two labellings of one tensor until their atoms pair up, and tells whether they do."""
    return all(
        by_axis(own, [x.size for x in atoms(other)]) is not None
        for own, other in ((first, second), (second, first))
    )


def joined(axes: Sequence[Labels]) -> Labels:
    return tuple(label for axis in axes for label in axis)


def _divides(part: Dim, whole: Dim) -> bool:
    return whole // part * part == whole
