"""Reads the bytes of a model's file. A start from the cache needs no more, so onnx is not imported."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from recurro.errors import ModelError

#: Protobuf's limit.
MAX_BYTES = (1 << 31) - 1
GIT_LFS = b"version https://git-lfs"
#: What people give in place of an ONNX model, by a pattern for its start. The first match counts.
_OTHER_FORMATS = {
    GIT_LFS: "a Git LFS pointer to one: run `git lfs pull`",
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|code/|models/|extra/|archive_format)|\x80\x02\x8a\nl\xfc\x9cF": (
        "a PyTorch file: load it in PyTorch, and export it with torch.onnx.export"
    ),
    rb"PK\x03\x04.{26}(metadata|config)\.json|\x89HDF": (
        "a Keras or HDF5 file: export it with model.export(format='onnx')"
    ),
    rb"PK\x03\x04.{26}[^.]*\.npy|\x93NUMPY": "NumPy arrays, which may be its inputs",
    rb"PK\x03\x04|\x1f\x8b": "a zip or gzip archive: unpack it",
    rb".{4}TFL3": "a TensorFlow Lite file: convert it with tf2onnx",
    rb".{4}ORTM": "ONNX Runtime's own .ort format: use the .onnx file that it was made from",
    rb'.{4}\x00{4}\{"': "a safetensors file, which holds weights and no graph",
    rb"GGUF": "a GGUF file",
    rb"\x80[\x02-\x05]": "a pickle: load it in Python, and export it to ONNX",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "a web page: download the raw file",
}


class Summary(NamedTuple):
    """What is known of an ONNX file besides its graph, so that nobody has to parse the file again."""

    #: The files of its external data.
    locations: tuple[str, ...]
    #: The names of its stored tensors.
    stored: tuple[str, ...]
    #: Its producer, version and the like, by ONNX Runtime's names for them.
    header: dict[str, Any]
    #: An ONNX model with the same inputs, and no nodes or weights.
    stub: bytes
    #: Whether it has a Loop node, without which it cannot run for ever.
    has_loop: bool


def other_format(data: bytes) -> str | None:
    """What a file that is no ONNX model is, and what to do about that."""
    return next(
        (what for start, what in _OTHER_FORMATS.items() if re.match(start, data[:1024], re.DOTALL)), None
    )


def read_model_file(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"cannot read {path}: it is not a regular file")
        if path.stat().st_size > MAX_BYTES:
            raise ModelError(f"{path} is not an ONNX model: it is over protobuf's limit of 2 GiB")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # A path with a NUL in it.
        raise ModelError(f"cannot read {str(path)!r:.200}: {error}") from None
