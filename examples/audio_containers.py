"""Looks at how an audio file is put together, since libsndfile reads only a part of some and says nothing.

Each function raises a ValueError with the reason why a file cannot be read whole.
"""

import itertools
import re
import struct
import zlib
from typing import Literal

_OGG_PAGE, _FIRST_PAGE, _LAST_PAGE = struct.Struct("<5xB8xI8xB"), 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_FLAC_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
#: A writer that cannot go back to a header puts a size from here up in it, or else 0.
_UNKNOWN_SIZE = 0x7F000000
#: The header of a frame of MPEG's layer III, and its tables: kilobits a second, and MPEG-1's sample rates.
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")
_MPEG_1_BITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_BITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MP3_RATES = (44100, 48000, 32000)
#: A decoder drops up to so many samples: the frame that holds the length, and the encoder's padding.
_MP3_PADDING = 4 * 1152


def recordings_in(data: bytes) -> list[bytes]:
    """Splits a file into the recordings that follow each other in it, as a chained Ogg's do."""
    starts = [0]
    if data.startswith(b"OggS"):
        starts = _ogg_starts(data)
    elif data.startswith((b"fLaC", b"ID3")):
        starts += [found.start() for found in _FLAC_START.finditer(data)][1:]
    elif data.startswith((b"RIFF", b"RF64", b"RIFX", b"FORM")):
        _check_chunks(data)
    return [data[start:end] for start, end in itertools.pairwise([*starts, len(data)])]


def check_length(data: bytes, format: str, stated: int | None, decoded: int) -> None:
    """Compares the number of samples that were decoded with those that the recording has."""
    expected = stated or 0
    if format == "MP3":
        first, samples = _mp3_frames(data)
        is_guess = not re.search(rb"Xing|Info", data[first : first + 48])
        expected = max(samples - _MP3_PADDING, 0 if is_guess else expected)
    if decoded < expected:
        raise ValueError(f"only {decoded} of about {expected} samples can be decoded")


def _ogg_starts(data: bytes) -> list[int]:
    starts, place, following = [], 0, None
    while data.startswith(b"OggS", place) and place + _OGG_PAGE.size <= len(data):
        flags, stream, segments = _OGG_PAGE.unpack_from(data, place)
        if flags & _FIRST_PAGE:
            starts.append(place)
        elif stream != following:
            raise ValueError("it holds several streams at once, or lacks the start of one")
        table = place + _OGG_PAGE.size
        end = table + segments + sum(data[table : table + segments])
        if not _has_its_checksum(data[place:end]):
            break
        place, following = end, None if flags & _LAST_PAGE else stream
    if not starts or not _is_trailer(data, place):
        raise ValueError("it is damaged or cut short")
    return starts


def _has_its_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits of each byte reversed, and with neither end inverted."""
    page = page.translate(_REVERSED_BITS)
    return ~zlib.crc32(page[:22] + bytes(4) + page[26:], ~0) % (1 << 32) == int.from_bytes(page[22:26])


def _check_chunks(data: bytes) -> None:
    """A recorder that dies leaves a WAV or AIFF file with more samples than its header counts."""
    order: Literal["big", "little"] = "little" if data.startswith((b"RIFF", b"RF64")) else "big"
    place, is_past_samples = 12, False
    while not _is_trailer(data, place):
        name, size = data[place : place + 4], int.from_bytes(data[place + 4 : place + 8], order)
        holds_samples = name in (b"data", b"SSND")
        if holds_samples and data.startswith(b"RF64"):
            size = int.from_bytes(data[28:36], order)
        elif holds_samples and (size == 0 or size >= max(_UNKNOWN_SIZE, len(data))):
            return
        end = place + 8 + size
        is_foreign = holds_samples or name == data[:4] or not _CHUNK_NAME.fullmatch(name)
        if is_past_samples and (is_foreign or end > len(data)):
            raise ValueError("it goes on past the end that its header gives")
        if end > len(data):
            raise ValueError("it is cut short")
        # An odd chunk is padded with a zero, though not by every writer.
        place = end + (size % 2 and data.startswith(b"\0", end))
        is_past_samples = is_past_samples or holds_samples


def _is_trailer(data: bytes, place: int) -> bool:
    """Whether the rest is the zeros that fill a block, or a tag such as taggers add to any file."""
    left = len(data) - place
    is_tag = data.startswith(b"ID3", place) or (left == 128 and data.startswith(b"TAG", place))
    return left < 8 or is_tag or (left < 4096 and not any(data[place:]))


def _mp3_frames(data: bytes) -> tuple[int, int]:
    """Gives the place of the first frame, and the samples in all frames that another one follows."""
    first, samples, place = None, 0, 0
    while found := _MP3_FRAME.search(data, place):
        (_, kind, sizes), place = found[0], found.start() + 1
        version, rate = kind >> 3 & 3, sizes >> 2 & 3
        if rate < len(_MP3_RATES):
            count, bits = (1152, _MPEG_1_BITS) if version == 3 else (576, _MPEG_2_BITS)
            hertz = _MP3_RATES[rate] >> {3: 0, 2: 1, 0: 2}[version]
            end = found.start() + count * 125 * bits[sizes >> 4] // hertz + (sizes >> 1 & 1)
            if data.startswith(found[0][:2], end):
                first, samples, place = found.start() if first is None else first, samples + count, end
    return first or 0, samples
