"""Compiles the models that quantizing tries out. They are of no later use, so they stay out of the cache."""

from recurro.api.core import ModelCore
from recurro.api.model import Model
from recurro.compiler.options import Options
from recurro.ir.source import Source


def model_of(source: Source, device: str = "cpu", threads: int | None = None) -> Model:
    return Model(ModelCore(source, Options(device, threads, None, {}, (), fallback=True)))
