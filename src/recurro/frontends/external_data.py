"""Finds the files of a model's external data, which must lie in the model's own folder.

A link could make a stranger's model read any file, so only those of two layouts are followed.

    Hugging Face's cache    REPO/snapshots/REVISION/.../NAME -> REPO/blobs/HASH [-> CACHE/blobs/HA/HASH]
    a Kubernetes volume     NAME -> ..data/NAME, and ..data -> ..TIME
"""

import os
import re
from pathlib import Path

from recurro.errors import ModelError

_CURRENT_VERSION = "..data"
_SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")


def pinned(model: Path) -> Path:
    """Gives a path that keeps naming this version of a model and its data when Kubernetes updates them."""
    try:
        real, folder = _real(model), _real(model.parent)
    except (OSError, ValueError):  # Reading it will say what is wrong.
        return model
    return real if real.parent != folder and _is_in_volume(folder, Path(model.name), real) else model


def data_file(model: Path, location: str) -> Path:
    """Gives the real path of the file that a model calls `location`, or refuses it."""
    name, folder = Path(os.path.normpath(location)), _real(model.parent)
    if name.is_absolute() or ".." in name.parts:
        raise _refusal(location, "lies outside the model's folder")
    path = folder / name
    real = _real(path)
    if not (real == path or _is_in_volume(folder, name, real) or _is_blob(folder / model.name, path, real)):
        raise _refusal(location, "is a link, which is not followed: copy the model's folder with `cp -rL`")
    if not real.exists():
        raise _refusal(location, f"is missing: it must lie beside the model, in {model.parent.absolute()}")
    return real


def _is_in_volume(folder: Path, name: Path, real: Path) -> bool:
    """Whether `real` is `name` in the current version of a volume at the folder, or on the way from it."""
    for inner in name.parents:
        volume = folder / inner
        version = _real(volume / _CURRENT_VERSION)
        if version.parent == volume and real == version / name.relative_to(inner):
            return True
    return False


def _is_blob(model: Path, path: Path, real: Path) -> bool:
    """Whether the model and `path` both link to blobs of one repository."""
    blob = _target(path)
    blobs, repository = blob.parent, blob.parent.parent
    if blobs.name != "blobs" or blobs != _target(model).parent or not (repository / "snapshots").is_dir():
        return False
    is_shared = _SHARED_BLOB.fullmatch(os.path.relpath(real, repository.parent))
    return model.is_symlink() and (real == blob or bool(is_shared))


def _target(path: Path) -> Path:
    """Follows one link, if the path is one."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _refusal(location: str, reason: str) -> ModelError:
    return ModelError(f"cannot read the model's external data: {location!r:.200} {reason}")
