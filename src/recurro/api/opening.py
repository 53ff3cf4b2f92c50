"""The two ways to a model: `compile` from ONNX, and `load` from a plan."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from recurro.api.arrays import require_flag, require_path
from recurro.api.core import ModelCore
from recurro.api.model import Model
from recurro.compiler.export.importing import CachedImport
from recurro.compiler.options import Options, Rule, checked_shapes, narrowed, spread
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.plans import loading, open_plan
from recurro.errors import taking_memory
from recurro.ir.source import Source
from recurro.plan.cache import has_a_name
from recurro.runtime.locks import CompileLock

if TYPE_CHECKING:
    import onnx

    from recurro.api.graph.graph import Graph


@runtime_checkable
class Describing(Protocol):
    """A `Graph`, told from a model without the import of its class."""

    def _as_source(self) -> Source: ...

    def _identity(self, source: Source) -> str | None: ...


@taking_memory
def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | Graph,
    *,
    device: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    placement: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    fallback: bool = True,
) -> Model:
    """Reads and checks an ONNX model or a `Graph`, and returns a `Model` that runs it.

    Code is generated at the first call, or by `Model.prepare`. `device` is "cpu", "cuda", "cuda:N" or
    "reference". `threads=None` uses as many threads as make the model faster. `precision` is "fp32",
    "fp32-split", "tf32", "tf32-conv", "fp16", "bf16", or None for the model's own. `shapes` narrows the
    inputs' shapes, where a string leaves that size symbolic. `placement` sends chosen nodes to other engines.
    A node that no engine compiles runs through `onnx.reference`, or with `fallback=False` is refused.
    """
    require_flag("fallback", fallback)
    given = checked_shapes({} if shapes is None else shapes)
    asked = Options(device, threads, precision, given, _rules(placement), fallback)
    with CompileLock():  # Nothing else takes this one: it only keeps a fork from the middle of an import.
        if isinstance(model, Describing):
            return _compile_graph(model, asked)
        return compile_import(CachedImport(model), asked)


def compile_import(importing: CachedImport, asked: Options) -> Model:
    if plan := importing.find(asked):
        options = replace(asked, shapes=plan.options.shapes)
        store = CodeStore(options, importing.identity, plan, trusted=True)
        return Model(ModelCore(plan.declared, options, store))

    from recurro.passes.rules.narrow import check_range
    from recurro.passes.specialise import check_declared

    source = importing.source()
    options = replace(asked, shapes=spread(source.inputs, asked.shapes))
    source = replace(source, inputs=narrowed(source.inputs, asked.shapes))
    store = CodeStore(options, importing.identity)
    checked = check_declared(source)
    check_range(source.graph, options.precision)
    core = ModelCore(source, options, store)
    if checked:
        core.runner.offer(checked)
    importing.keep(asked, options, core.runner)
    return Model(core)


@taking_memory
def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    threads: int | None = None,
    trusted: bool = False,
    jit: bool = True,
) -> Model:
    """Opens a plan that `Model.save` or `recurro compile` wrote. Later changes to the file do not matter.

    `device` and `threads` are by default the plan's. Its machine code runs only if it is `trusted`, as a
    program would be. Code that cannot be used is generated again from the plan's graph, with one warning
    that says why. With `jit=False` that is a `PlanError`, and so is a call that the plan has no code for.
    """
    require_path(path)
    require_flag("trusted", trusted)
    require_flag("jit", jit)
    with loading(os.fspath(path)):
        plan = open_plan(path)
        options = plan.options if threads is None else replace(plan.options, threads=threads)
        if device is not None:
            # A precision that was chosen for a GPU's sake does not follow the plan to a CPU.
            on_gpu = str(device).startswith("cuda") or any(x.engine == "cuda" for x in options.placement)
            dropped = options.device.startswith("cuda") and not on_gpu
            options = replace(options, device=device, precision=None if dropped else options.precision)
        identity = plan.container.checksum.hex() if has_a_name(path) else None
        store = CodeStore(options, identity, plan, trusted=trusted, jit=jit)
        return Model(ModelCore(plan.declared, options, store))


def _compile_graph(graph: Describing, asked: Options) -> Model:
    """Compiles a graph with its named dims symbolic."""
    from recurro.passes.rules.narrow import check_range

    source = graph._as_source()
    check_range(source.graph, asked.precision)
    source = replace(source, inputs=narrowed(source.inputs, asked.shapes))
    options = replace(asked, shapes={info.name: info.shape or () for info in source.inputs})
    return Model(ModelCore(source, options, CodeStore(options, graph._identity(source))))


def _rules(placement: str | os.PathLike[str] | Mapping[str, Any] | None) -> tuple[Rule, ...]:
    if placement is None:
        return ()
    from recurro.compiler.segments.placement import read_rules

    return read_rules(placement)
