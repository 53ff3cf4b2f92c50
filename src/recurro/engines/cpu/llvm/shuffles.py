"""Moves elements between the lanes of several vectors."""

from collections.abc import Sequence

from recurro.engines.cpu.llvm.functions import apply
from recurro.engines.cpu.llvm.writer import LlvmValue


def transpose(rows: Sequence[LlvmValue]) -> list[LlvmValue]:
    """Transposes a square of vectors, whose side is a power of two.

    Each round swaps one bit of the row's number with that bit of the lane's.
    """
    code, side, result = rows[0].code, len(rows), list(rows)
    for bit in (1 << n for n in reversed(range(side.bit_length() - 1))):
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        for n in (n for n in range(side) if not n & bit):
            pair = result[n], result[n + bit]
            result[n], result[n + bit] = code.shuffle(*pair, low), code.shuffle(*pair, [k + bit for k in low])
    return result


def lane_totals(vectors: Sequence[LlvmValue], function: str = "add") -> list[LlvmValue]:
    """The sum or other total of each vector's lanes, in order, in the lanes of as few vectors as hold them.

    Each round adds neighbouring lanes, and so puts two vectors into one.
    """
    code, lanes, result = vectors[0].code, vectors[0].lanes, list(vectors)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(result[::2], [*result[1::2], result[-1]], strict=False)
        result = [apply(function, *(code.shuffle(*x, range(n, 2 * lanes, 2)) for n in (0, 1))) for x in pairs]
    return result


def interleave(parts: Sequence[LlvmValue]) -> LlvmValue:
    """One vector with the first lane of each part, then the second of each, and so on."""
    code, count, lanes, joined = parts[0].code, len(parts), parts[0].lanes, list(parts)
    while len(joined) > 2:
        pairs = zip(joined[::2], [*joined[1::2], joined[-1]], strict=False)
        joined = [code.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return code.shuffle(
        joined[0], joined[1], [n * lanes + lane for lane in range(lanes) for n in range(count)]
    )
