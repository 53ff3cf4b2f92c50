"""The reason why a scan cannot be one recurrence."""

from recurro.ops import primitives as p

CONVOLUTION = "it has a convolution"
MOVES = "it moves values between rows"
PRODUCTS = (p.Matmul, p.Conv)


class Misfit(Exception):
    """The exception that says why a scan does not fit the step form, in words for the author of the cell.

    `sources` numbers the source nodes of the kernel at fault. If only some kinds of primitive can be to blame
    among those, `ops` has them.
    """

    def __init__(self, reason: str, sources: frozenset[int] = frozenset(), *ops: type[p.Primitive]) -> None:
        super().__init__(reason)
        self.sources, self.ops = sources, ops
