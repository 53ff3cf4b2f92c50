"""Sliding windows over the axes after batch and channels, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, Shape, ceil_divide, maximum
from recurro.ops import primitives as p
from recurro.ops.array import pad
from recurro.ops.builder import Tensor

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Sliding:
    """A sliding window: its size, stride, dilation and padding along each axis."""

    sizes: Ints
    strides: Ints
    dilations: Ints
    before: Shape
    after: Shape

    @property
    def spans(self) -> Ints:
        return tuple((size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True))

    def along(self, axis: int) -> "Sliding":
        one = slice(axis, axis + 1)
        return Sliding(
            self.sizes[one], self.strides[one], self.dilations[one], self.before[one], self.after[one]
        )

    def padded_by(self, totals: Sequence[Dim], auto_pad: AutoPad) -> "Sliding":
        """Shares each axis's total padding between its two ends. An odd element goes last only for
        SAME_UPPER.
        """
        totals = [maximum(total, 0) for total in totals]
        before = tuple((total + int(auto_pad != "SAME_UPPER")) // 2 for total in totals)
        return replace(self, before=before, after=tuple(t - b for t, b in zip(totals, before, strict=True)))

    def over(self, space: Shape, auto_pad: AutoPad) -> "Sliding":
        """Gives the window with the padding that `auto_pad` asks for, over axes of the sizes `space`."""
        if not auto_pad.startswith("SAME"):
            return self
        axes = zip(space, self.strides, self.spans, strict=True)
        return self.padded_by([(ceil_divide(n, by) - 1) * by + span - n for n, by, span in axes], auto_pad)

    def windows(self, x: Tensor, fill: float) -> Tensor:
        """Gives all the windows of `x`, padded with `fill`: [..., *space] becomes [..., *positions,
        *sizes].
        """
        kept = (0,) * (x.rank - len(self.sizes))
        padded = pad(x, (*kept, *self.before), (*kept, *self.after), fill)
        return x.builder.emit(p.Window(self.sizes, self.strides, self.dilations), padded)


def sliding(
    x: Tensor, sizes: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None, auto_pad: AutoPad
) -> Sliding:
    """Makes a window from ONNX's attributes, checked against `x`. It has `pads`, but `over` applies
    `auto_pad`.
    """
    rank = len(sizes)
    if not rank or x.rank != rank + 2:
        raise ShapeError(f"a window of {list(sizes)} cannot slide over shape {x.guards.show(x.shape)}")
    pads = per_axis("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(pads):
        raise ModelError(f"pads {list(pads)} cannot be given together with auto_pad {auto_pad}")
    return Sliding(
        per_axis("kernel_shape", sizes, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
        pads[:rank],
        pads[rank:],
    )


def per_axis(name: str, values: Ints | None, count: int, least: int) -> Ints:
    """Checks a list of `count` integers. `least` is their lower bound, and their default."""
    values = values or (least,) * count
    if len(values) != count or any(value < least for value in values):
        raise ModelError(f"{name}: expected {count} values of at least {least}, got {list(values)}")
    return values
