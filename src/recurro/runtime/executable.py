"""What every engine's compiled variant offers to the model that holds it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from recurro.ir.dims import Symbol
from recurro.ir.signature import Signature


class CheckedStream(int):
    """A CUDA stream on which a call that could find a fault in the data waits, and so raises it itself."""


#: The legacy stream, for a caller that keeps the results as a state.
CHECKED_STREAM = CheckedStream(1)


class Image(Protocol):
    """A variant's code and packed weights, in the form that is saved."""

    @property
    def target(self) -> str:
        """For messages."""

    @property
    def needs(self) -> frozenset[str]:
        """It runs on any machine that offers them all."""

    @property
    def threads(self) -> int:
        """The most CPU threads that it can use."""


class Executable(Protocol):
    """One variant, ready to run. Threads may share it."""

    @property
    def signature(self) -> Signature: ...

    @property
    def try_run(self) -> Callable[[Any], dict[str, Any] | None]:
        """The short way in. Given a user's feeds, unchecked, it returns the outputs by name.

        It returns None, having done nothing, unless the feeds are a dict of just the inputs, in a form that
        it can use as they are, and the signature accepts them. Faults in the data raise, as in `run`.
        """

    def run(
        self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], out: Sequence[Any], stream: int | None
    ) -> list[Any]:
        """Runs on inputs that the signature has matched, and returns the outputs, which alias no input.

        An array is a row-major, aligned NumPy array in native byte order, or on a GPU a `DeviceArray`. `out`
        has for each output None, or such an array to fill and return, which overlaps no other array.
        """

    def workspace_size(self, sizes: Mapping[Symbol, int]) -> int:
        """The bytes that `run_in` needs, at any address."""

    def run_in(
        self,
        workspace: Any,
        inputs: Sequence[Any],
        sizes: Mapping[Symbol, int],
        out: Sequence[Any],
        stream: int | None,
    ) -> None:
        """As `run`, with every array given and on the engine's device. Its scratch memory is `workspace`."""

    def profile(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[float]:
        """The seconds that each of its reported kernels takes in a call like `run`. It may make several."""

    def synchronize(self) -> None:
        """Waits for work that `run` left in flight, and raises any fault that it found."""
