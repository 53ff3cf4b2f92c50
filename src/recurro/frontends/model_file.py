"""Reads the bytes of a model's file. A start from the cache needs no more, so onnx is not imported."""

from pathlib import Path

from recurro.errors import ModelError

#: Protobuf's limit.
MAX_BYTES = (1 << 31) - 1


def read_model_file(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"cannot read {path}: it is not a regular file")
        if path.stat().st_size > MAX_BYTES:
            raise ModelError(f"{path} is not an ONNX model: it is over protobuf's limit of 2 GiB")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
