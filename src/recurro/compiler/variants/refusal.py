"""The error by which an engine turns nodes away, so that the model is cut around them."""

from collections.abc import Mapping, Sequence

from recurro.ir.graph import Node


class TurnedAwayError(Exception):
    """An engine's segment cannot be compiled whole, because of these nodes.

    With `needs_data`, their only fault is a size that is not known until earlier nodes have run.
    """

    def __init__(self, reasons: Mapping[Node, Sequence[str]], *, needs_data: bool = False) -> None:
        super().__init__()
        self.reasons, self.needs_data = reasons, needs_data
