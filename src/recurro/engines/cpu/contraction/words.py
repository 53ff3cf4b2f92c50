"""Packs pairs of 16-bit weights as whole words, where they lie side by side before and after.

Those can be transposed in vectors. Single weights would be gathered one by one.
"""

from collections.abc import Callable
from dataclasses import replace

from recurro.engines.cpu.kernel.frame import Alias
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Buffer, Choose, Convert, Load, Scalar


def in_words(packing: Map, is_steady: Callable[[Buffer], bool]) -> Map:
    """The same packing with half the stores, if it runs in every call and only moves such pairs."""
    packed, aliases = packing.stores[0].buffer, dict[Buffer, Buffer]()
    if packed.dtype is not DType.BF16 or len(packing.stores) % 2:
        return packing

    def word(low: Scalar, high: Scalar) -> Scalar | None:
        match low, high:
            case Load(buffer, offset), _ if high is Load(buffer, offset + 1) and offset % 2 == 0:
                if buffer.dtype is packed.dtype and buffer.role != "constant" and not is_steady(buffer):
                    return Load(
                        aliases.setdefault(buffer, Alias(DType.U32, buffer.size // 2, of=buffer)), offset // 2
                    )
            case Convert(), Convert() if low.type is high.type and low.type in (packed.dtype, DType.F32):
                return word(low.operand, high.operand)
            case Choose(), Choose() if low.conditions == high.conditions:
                inside, outside = word(low.inside, high.inside), word(low.outside, high.outside)
                return inside and outside and Choose(low.conditions, inside, outside)
        return None

    words, stores = Buffer(DType.U32, packed.size // 2), []
    for low, high in zip(packing.stores[::2], packing.stores[1::2], strict=True):
        value = word(low.value, high.value)
        if value is None or high.offset != low.offset + 1 or low.offset % 2 != 0:
            return packing
        stores.append(Store(words, low.offset // 2, value))
    return replace(packing, stores=tuple(stores))
