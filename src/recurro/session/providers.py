"""ONNX Runtime's execution providers, as recurro's devices."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from recurro.compiler.devices import has_gpu
from recurro.errors import InputError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if has_first_gpu() else [CPU]


def get_device() -> str:
    return "GPU" if has_first_gpu() else "CPU"


def listed(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    """Each provider's options, by its name, in the order of preference."""
    given = [providers] if isinstance(providers, str) else list(providers or ())
    if options and len(options) != len(given):
        raise InputError(
            f"providers: expected a list, as long as any provider_options, got {providers!r:.200}"
        )
    found: dict[str, Any] = {}
    for position, provider in enumerate(given):
        match provider:
            case str():
                found.setdefault(provider, options[position] if options else {})
            case (str(name), Mapping() as own):
                found.setdefault(name, own)
            case _:
                raise InputError(f"providers: expected a name or (name, options), got {provider!r:.200}")
    return found


def _warn_of(name: str) -> None:
    warnings.warn(f"{name!r} is not among recurro's providers, {get_available_providers()}", stacklevel=4)


def device_for(providers: Mapping[str, Any], pass_over: Callable[[str], None] = _warn_of) -> str:
    """Finds the device of the first provider that recurro has, and calls `pass_over` for each one before it.

    By default that warns, as ONNX Runtime does.
    """
    for name, options in providers.items():
        if name == CPU:
            break
        if name == CUDA and has_first_gpu():
            return f"cuda:{options.get('device_id', 0)}"
        pass_over(name)
    return "cpu"


@functools.cache
def has_first_gpu() -> bool:
    return has_gpu(0)
