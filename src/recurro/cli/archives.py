"""Reads and writes the files of commands: named arrays as .npz, with no pickle either way, and text."""

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurro.bench.agreement import Arrays
from recurro.errors import InputError
from recurro.plan.atomic import replacing

# What zipfile and NumPy's header parser raise on a damaged, encrypted or oddly compressed file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, RuntimeError, ValueError)


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                for member in archive.namelist()
            }
    except _DAMAGE as error:
        remedy = "write one with numpy.savez(file, NAME=array), by the names of the inputs"
        raise InputError(f"{path} is not an .npz file of plain arrays ({error}): {remedy}") from error


def check_destination(path: Path, *sources: Path | None) -> None:
    """`sources` are the files that the command reads, and must not replace."""
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in sources):
        raise InputError(f"cannot write {path}: it is the model or its inputs")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it exists, and is not a regular file")


def write_arrays(path: Path, arrays: Arrays) -> None:
    # numpy.savez takes names as keywords, so it cannot write an array that is named `file`.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(str) if array.dtype.hasobject else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
