"""The user's choices for one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from recurro.errors import InputError
from recurro.ir.dims import MAX_SIZE
from recurro.ir.source import TensorInfo, fits

ENGINES = ("cpu", "cuda", "reference", "fallback")
#: The dims that the user has given for inputs, by name. A string is a symbol, and None says nothing.
Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


class Rule(NamedTuple):
    """One rule of a placement, which sends nodes to an engine.

    A node has to match `op` and the shell pattern `name`, where they are given.
    """

    engine: str
    op: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Options:
    """The arguments of `recurro.compile`, or what stands for them in a built graph or a layer."""

    device: str
    threads: int | None = None
    precision: str | None = None
    shapes: Shapes = field(default_factory=dict)
    placement: tuple[Rule, ...] = ()
    fallback: bool = False
    #: The names of graph passes to run in place of the usual ones.
    passes: tuple[str, ...] | None = None
    #: The name of a schedule that overrules the engine's cost models, and the values of its knobs.
    schedule: tuple[str, Mapping[str, int]] | None = None
    #: Whether idle workers spin for a moment before they sleep. It shapes no code, so it is in no cache key.
    spinning: bool = field(default=True, repr=False)
    #: Whether the CPU's code keeps its kernels, as a profile needs. They are many objects for the collector.
    profiled: bool = field(default=False, repr=False)

    def precision_on(self, engine: str) -> str | None:
        """The precision that the passes round weights to. A GPU's engine decides for each product."""
        return None if engine == "cuda" else self.precision


def checked_shapes(shapes: Any) -> dict[str, tuple[int | str, ...]]:
    def is_dim(dim: Any) -> bool:
        return bool(dim) if isinstance(dim, str) else isinstance(dim, Integral) and 0 <= int(dim) <= MAX_SIZE

    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes: expected a dict of input name to shape, got {type(shapes).__name__}")
    for name, shape in shapes.items():
        if not isinstance(shape, tuple | list) or not all(map(is_dim, shape)):
            raise InputError(f"shapes: expected sizes and names for input {name!r}, got {shape!r:.200}")
    return {name: tuple(d if isinstance(d, str) else int(d) for d in shape) for name, shape in shapes.items()}


def narrowed(inputs: Sequence[TensorInfo], shapes: Shapes) -> tuple[TensorInfo, ...]:
    """The inputs, with the user's shapes in place of the declared ones."""
    known = {info.name: info for info in inputs}
    for name, shape in shapes.items():
        if name not in known:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(known)}")
        declared = known[name].shape
        if declared is not None and not fits(shape, declared):
            raise InputError(f"shapes: input {name!r} is declared as {list(declared)}, got {list(shape)}")
        known[name] = replace(known[name], shape=tuple(shape))
    return tuple(known.values())


def spread(inputs: Sequence[TensorInfo], shapes: Shapes) -> Shapes:
    """The user's shapes, and what they suggest for other inputs' dims that have the same declared name."""
    given = (zip(info.shape or (), shapes.get(info.name, ()), strict=False) for info in inputs)
    renamed = {declared: dim for pairs in given for declared, dim in pairs if isinstance(declared, str)}
    suggested = {
        info.name: tuple(renamed.get(dim) if isinstance(dim, str) else dim for dim in info.shape)
        for info in inputs
        if info.shape is not None
    }
    return {**suggested, **shapes} if shapes else {}
