"""The errors that recurro raises on purpose."""

from typing import Any, Self


class RecurroError(Exception):
    """The base of every error that recurro raises on purpose."""

    #: The source nodes at fault, outermost first, where they are known.
    nodes: tuple[Any, ...] = ()

    def at(self, *nodes: Any) -> Self:
        self.nodes = nodes
        return self


class ModelError(RecurroError):
    """The model or graph is malformed."""


class UnsupportedError(RecurroError):
    """The model is valid, but needs something that recurro or the chosen engine lacks."""


class InputError(RecurroError):
    """An argument or a fed array does not suit the model."""


class PlanError(RecurroError):
    """A saved plan cannot be read or used."""


class DeviceError(RecurroError):
    """The device is missing, or failed."""


class ShapeError(ModelError):
    """An op's operands do not fit together. When the feeds chose their sizes, the feeds are at fault."""


class NeedsDataError(UnsupportedError):
    """A size or a path through the graph depends on data, so it cannot be part of the same compiled code."""

    #: The names of the inputs that would settle it, where those are known.
    inputs: frozenset[str] = frozenset()


def out_of_range(what: str, value: int, low: int, high: int) -> InputError:
    """The fault of a length or an index, in the same words on every engine."""
    return InputError(f"{what}: expected values from {low} to {high}, got {value}")
