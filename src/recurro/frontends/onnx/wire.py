"""Takes the large stored tensors out of a model's bytes, so that protobuf parses only the rest.

Protobuf would copy each of them twice, and holds the GIL for a whole file.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx

#: Only a tensor of at least this many bytes is taken out, and only from a file of this many.
LEAST_TENSOR_BYTES, LEAST_FILE_BYTES = 16 << 10, 4 << 20
#: A message with more fields is left to protobuf, which reads them a hundred times faster.
_MOST_FIELDS = 1 << 18

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (
    number << 3 | _WITH_LENGTH
    for number in (
        onnx.ModelProto.GRAPH_FIELD_NUMBER,
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
        onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
    )
)


class Stripped(NamedTuple):
    """A model's bytes, less the `raw_data` of some of its main graph's initializers."""

    rest: bytes
    #: Views of the original bytes, by the positions of those initializers.
    raw_data: Mapping[int, memoryview]


class _Field(NamedTuple):
    """`tag` holds a field's number and its wire type. `whole` is the field with its tag and any length."""

    tag: int
    whole: memoryview
    contents: memoryview


def stripped(data: bytes | memoryview) -> Stripped:
    """Bytes that are not plainly well formed stay whole, for protobuf to judge."""
    raw_data: dict[int, memoryview] = {}
    positions = itertools.count()

    def tensor(field: _Field) -> bytes | memoryview:
        position = next(positions)
        parts = list(_fields(field.contents)) if len(field.contents) >= LEAST_TENSOR_BYTES else []
        if not (found := [x.contents for x in parts if x.tag == _RAW_DATA]):
            return field.whole
        raw_data[position] = found[-1]
        return _with_length(field.tag, [x.whole for x in parts if x.tag != _RAW_DATA])

    def graph(field: _Field) -> bytes:
        parts = [tensor(x) if x.tag == _INITIALIZER else x.whole for x in _fields(field.contents)]
        return _with_length(field.tag, parts)

    if len(data) >= LEAST_FILE_BYTES:
        with suppress(IndexError, ValueError):
            parts = [graph(x) if x.tag == _GRAPH else x.whole for x in _fields(memoryview(data))]
            return Stripped(b"".join(parts), raw_data)
    return Stripped(bytes(data), {})


def _fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    for _ in range(_MOST_FIELDS):
        if (start := end) == len(message):
            return
        tag, first = _read_varint(message, start)
        if tag & 7 == _WITH_LENGTH:
            size, first = _read_varint(message, first)
            end = first + size
        elif tag & 7 == _VARINT:
            end = _read_varint(message, first)[1]
        else:
            end = first + _FIXED_SIZES.get(tag & 7, len(message))
        if tag < 8 or end > len(message):
            raise ValueError("not a field")
        yield _Field(tag, message[start:end], message[first:end])
    raise ValueError("too many fields")


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for n in range(10):
        byte = data[start + n]
        number |= (byte & 127) << 7 * n
        if byte < 128:
            return number, start + n + 1
    raise ValueError("not a varint")


def _with_length(tag: int, parts: list[bytes | memoryview]) -> bytes:
    """A field whose tag takes one byte."""
    head, size = [tag], sum(map(len, parts))
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return b"".join([bytes([*head, size]), *parts])
