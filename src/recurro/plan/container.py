"""The frame around every file that recurro saves: a header, a checksum, and numbered, aligned sections.

    bytes 0-7     MAGIC
          8-39    the SHA-256 of everything after it
          40-43   the kind
          44-47   the format version
          48-55   the file's size
          56-63   the number of sections
          64-     each section's offset and size, 8 bytes each; then the sections

Numbers are little-endian. The last section is a FlatBuffer, which names the others by number. Tensors lie
outside it because FlatBuffers neither aligns them nor grows past 2 GiB.
"""

import enum
import hashlib
import io
import os
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recurro.errors import PlanError
from recurro.ir.dtype import Array
from recurro.plan.atomic import replacing
from recurro.runtime.os import drop_pages, map_file
from recurro.runtime.weights import aligned_bytes, flat_bytes

MAGIC = b"\x89RCR\r\n\x1a\n"
#: Raise it whenever an older reader would misread a file. Every earlier version must stay readable.
FORMAT_VERSION = 1
ALIGNMENT = 64

_HEADER = struct.Struct("<8s32s4sIQQ")
_CHECKED_FROM = 40
_PLACE = struct.Struct("<QQ")


class Kind(enum.Enum):
    GRAPH = b"GRPH"
    SCHEDULES = b"SCHD"
    PLAN = b"PLAN"
    CACHE_ENTRY = b"CODE"

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class SectionWriter:
    """Collects the sections of one file. Nothing is copied until the file is made."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._sections: list[memoryview] = []
        self._numbers: dict[tuple[int, int], int] = {}

    def add(self, data: bytes | Array) -> int:
        """The number of the section that holds these bytes, or this array's elements in row-major order."""
        flat = data if isinstance(data, bytes) else flat_bytes(data)
        place = (id(flat) if isinstance(flat, bytes) else flat.ctypes.data, len(flat))
        if place not in self._numbers:
            self._numbers[place] = len(self._sections)
            self._sections.append(memoryview(flat) if isinstance(flat, bytes) else flat.data)
        return self._numbers[place]

    def size(self, root: bytes | memoryview) -> int:
        """The file will be no larger than this."""
        return sum(len(section) + _PLACE.size + ALIGNMENT for section in (*self._sections, root, MAGIC))

    def to_bytes(self, root: bytes | bytearray) -> bytes:
        return b"".join(self._pieces(root))

    def save(self, path: str | os.PathLike[str], root: bytes | memoryview, *, cached: bool = False) -> None:
        """Writes the whole file or nothing."""
        with replacing(Path(path), cached=cached) as file:
            file.writelines(self._pieces(root))
        for section in self._sections:
            if isinstance(section.obj, np.ndarray):
                drop_pages(section.obj)

    def _pieces(self, root: bytes | bytearray | memoryview) -> list[bytes | memoryview]:
        sections = [*self._sections, memoryview(root)]
        table: list[bytes] = []
        body: list[bytes | memoryview] = []
        end = _HEADER.size + _PLACE.size * len(sections)
        for section in sections:
            padding = -end % ALIGNMENT
            table.append(_PLACE.pack(end + padding, len(section)))
            body += [bytes(padding), section]
            end += padding + len(section)
        header = _HEADER.pack(MAGIC, b"", self._kind.value, FORMAT_VERSION, end, len(sections))
        checked = [header[_CHECKED_FROM:], *table, *body]
        digest = hashlib.sha256()
        for piece in checked:
            digest.update(piece)
        return [MAGIC, digest.digest(), *checked]


class Container:
    """A file that has passed its checks. Its sections are read-only views, which keep its bytes alive."""

    def __init__(self, version: int, checksum: bytes, sections: Sequence[memoryview]) -> None:
        self.version, self.checksum = version, checksum
        *self._sections, self.root = sections

    def section(self, number: int) -> memoryview:
        if not 0 <= number < len(self._sections):
            raise PlanError(f"it refers to section {number}, and has only {len(self._sections)}")
        return self._sections[number]

    def array(self, number: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        """A read-only view, not a copy."""
        section = self.section(number)
        try:
            return np.frombuffer(section, dtype).reshape(shape)
        except ValueError:
            expected = f"{dtype}{list(shape)}"
            raise PlanError(f"section {number} has {len(section)} bytes, which is not a {expected}") from None


def from_bytes(data: bytes | bytearray | memoryview, kind: Kind) -> Container:
    """Takes one copy, so that the sections are aligned and cannot change."""
    given = np.frombuffer(data, np.uint8)
    copy = aligned_bytes(given.size)
    copy[:] = given
    return _held(copy, kind)


def read_open_file(file: io.BufferedReader, kind: Kind) -> Container:
    """Reads the whole file. A map of it, even a private one, would show what is written to it later."""
    copy = aligned_bytes(checked_size(file, kind))
    return _held(copy[: file.readinto(copy.data)], kind)


def map_open_file(file: io.BufferedRandom, kind: Kind) -> Container:
    """Maps a file that nobody can write. The checksum reads it apart, so unused sections take no memory."""
    view = map_file(file.fileno(), os.fstat(file.fileno()).st_size)
    file.seek(_CHECKED_FROM)
    return _checked(view, kind, lambda: hashlib.file_digest(file, "sha256").digest())


def checked_size(file: io.BufferedReader, kind: Kind) -> int:
    """Refuses a file by its header alone, so that a wrong one takes neither memory nor time."""
    size = os.fstat(file.fileno()).st_size
    _check_header(file.peek(), size, kind)
    return size


def open_regular(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Opening a pipe would wait for ever."""
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise PlanError("it is not a regular file")
    return Path(path).open("rb")


def _held(data: Array, kind: Kind) -> Container:
    view = data.data.toreadonly()
    return _checked(view, kind, lambda: hashlib.sha256(view[_CHECKED_FROM:]).digest())


def _checked(data: memoryview, kind: Kind, digest: Callable[[], bytes]) -> Container:
    _check_header(data, len(data), kind)
    _, checksum, found, version, _, count = _HEADER.unpack_from(data)
    if digest() != checksum:
        raise PlanError("it is damaged or altered: its checksum does not match")
    if found != kind.value:
        other = next((f"a {other}" for other in Kind if other.value == found), "something unknown")
        raise PlanError(f"expected a {kind}, got {other}")
    return Container(version, checksum, list(_sections(data, count)))


def _check_header(start: bytes | memoryview, length: int, kind: Kind) -> None:
    if start[: len(MAGIC)] != MAGIC[: len(start)]:
        raise PlanError(f"it is not a recurro {kind}: it does not start as one does")
    if len(start) < _HEADER.size:
        raise PlanError(f"it is truncated: it has {length} bytes, and a header takes {_HEADER.size}")
    _, _, _, version, size, _ = _HEADER.unpack_from(start)
    if version > FORMAT_VERSION:
        known = f"this release reads up to {FORMAT_VERSION}"
        raise PlanError(f"it has format version {version}, and {known}: a newer recurro is needed")
    if size != length:
        fault = "truncated" if length < size else "altered"
        raise PlanError(f"it is {fault}: expected {size} bytes, got {length}")


def _sections(data: memoryview, count: int) -> Iterator[memoryview]:
    end = _HEADER.size + _PLACE.size * count
    if count == 0 or end > len(data):
        raise PlanError(f"it is malformed: it claims {count} sections")
    for offset, size in _PLACE.iter_unpack(data[_HEADER.size : end]):
        if offset % ALIGNMENT or offset < end or offset + size > len(data):
            raise PlanError(f"it is malformed: a section of {size} bytes cannot lie at {offset}")
        end = offset + size
        yield data[offset:end]
