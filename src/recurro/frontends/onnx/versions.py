"""Brings a node to the newest form of its op, so that a builder knows only that one.

`onnx.version_converter` is not used: it takes whole models only, refuses some valid ones, and would hide the
nodes that the author wrote.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dtype import Array

#: The builders cover the forms that ops have in these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 29


@dataclass
class LikeFirst:
    """A number that takes the dtype of the node's first input."""

    value: Array


Input: TypeAlias = str | Array | LikeFirst


@dataclass
class Draft:
    """A node being upgraded. An input is a value's name, "" if it is absent, or a new constant."""

    op: str
    inputs: list[Input]
    attributes: dict[str, Any]

    def put(self, position: int, value: Input) -> None:
        self.inputs += [""] * (position + 1 - len(self.inputs))
        self.inputs[position] = value

    def take(self, name: str, dtype: type) -> Array:
        try:
            return np.array(self.attributes.pop(name), dtype)
        except (ValueError, TypeError):
            raise ModelError(f"attribute {name}: expected numbers") from None


Rule: TypeAlias = Callable[[Draft], None]


def upgrade(draft: Draft, opset: int) -> None:
    for changed_in, rule in _RULES.get(draft.op, ()):
        if opset < changed_in:
            rule(draft)


def _to_input(name: str, position: int, dtype: type = np.int64, *, like_first: bool = False) -> Rule:
    def rule(draft: Draft) -> None:
        if name in draft.attributes:
            value = draft.take(name, dtype)
            draft.put(position, LikeFirst(value) if like_first else value)

    return rule


def _default(name: str, value: object) -> Rule:
    return lambda draft: draft.attributes.update({name: value} | draft.attributes)


def _renamed(op: str) -> Rule:
    return lambda draft: setattr(draft, "op", op)


def _constant(draft: Draft) -> None:
    for kind, dtype in (("float", np.float32), ("int", np.int64), ("string", object)):
        for name in draft.attributes.keys() & {f"value_{kind}", f"value_{kind}s"}:
            draft.attributes["value"] = draft.take(name, dtype)
    if "sparse_value" in draft.attributes:
        draft.attributes["value"] = draft.attributes.pop("sparse_value")


def _top_k(draft: Draft) -> None:
    if "k" in draft.attributes:
        draft.put(1, draft.take("k", np.int64).reshape(-1))


def _resize(draft: Draft) -> None:
    draft.op = "Resize"
    draft.inputs.insert(1, "")
    draft.attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="simple")
    if draft.attributes.get("mode") == "bilinear":
        draft.attributes["mode"] = "linear"


def _grid_sample(draft: Draft) -> None:
    if draft.attributes.get("mode") in ("bilinear", "bicubic"):
        draft.attributes["mode"] = draft.attributes["mode"].removeprefix("bi")


_ALWAYS = 1 << 63
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

#: For each op, the opset that changed its form, and the rule for a node from before that.
_RULES: Mapping[str, list[tuple[int, Rule]]] = {
    "Clip": [
        (11, _to_input("min", 1, np.float32, like_first=True)),
        (11, _to_input("max", 2, np.float32, like_first=True)),
    ],
    "Constant": [(_ALWAYS, _constant)],
    "DFT": [(20, _default("axis", 1)), (20, _to_input("axis", 2))],
    "Dropout": [(12, _to_input("ratio", 1, np.float32))],
    "DynamicSlice": [(_ALWAYS, _renamed("Slice"))],
    "GridSample": [(20, _grid_sample)],
    **{f"Memcpy{way}Host": [(_ALWAYS, _renamed("Identity"))] for way in ("From", "To")},
    "Pad": [(11, _to_input("pads", 1)), (11, _to_input("value", 2, np.float32, like_first=True))],
    **{f"Reduce{name}": [(18, _to_input("axes", 1))] for name in _REDUCTIONS},
    "ReduceSum": [(13, _to_input("axes", 1))],
    "Resize": [(11, _resize)],
    "RoiAlign": [(16, _default("coordinate_transformation_mode", "output_half_pixel"))],
    "Scatter": [(_ALWAYS, _renamed("ScatterElements"))],
    "Slice": [(10, _to_input("starts", 1)), (10, _to_input("ends", 2)), (10, _to_input("axes", 3))],
    "Split": [(13, _to_input("split", 1))],
    "Squeeze": [(13, _to_input("axes", 1))],
    "TopK": [(10, _top_k)],
    "Unsqueeze": [(13, _to_input("axes", 1))],
    "Upsample": [(9, _to_input("scales", 1, np.float32)), (_ALWAYS, _resize)],
    "com.microsoft.TransposeMatMul": [(_ALWAYS, _renamed("com.microsoft.FusedMatMul"))],
}
