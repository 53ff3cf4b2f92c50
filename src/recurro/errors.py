"""The errors that recurro raises on purpose."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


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


class OutOfRangeError(InputError):
    """A length or an index failed the check that is named `what`."""

    what = ""


class PlanError(RecurroError):
    """A plan or another saved file cannot be written, read or used."""


class DeviceError(RecurroError):
    """The device is missing, or failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The host cannot give the memory that a model or a call needs."""


class ShapeError(ModelError):
    """An op's operands do not fit together. When the feeds chose their sizes, the feeds are at fault."""


class NeedsDataError(UnsupportedError):
    """A size or a path through the graph depends on data, so it cannot be part of the same compiled code."""

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        #: The names of the inputs that would settle it, where those are known.
        self.inputs = inputs


def out_of_memory(error: MemoryError) -> OutOfMemoryError:
    if isinstance(error, OutOfMemoryError):
        return error
    return OutOfMemoryError(
        f"out of memory: {str(error) or 'the model needs more than there is for this call'}"
    )


def taking_memory(function: Callable[P, R]) -> Callable[P, R]:
    """For a public function: a file can ask for any amount, so to run out is an error of recurro's too."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except MemoryError as error:
            raise out_of_memory(error) from None

    return call


def out_of_range(what: str, value: int, low: int, high: int) -> OutOfRangeError:
    """The fault of a length or an index, in the same words on every engine."""
    error = OutOfRangeError(f"{what}: expected values from {low} to {high}, got {value}")
    error.what = what
    return error
