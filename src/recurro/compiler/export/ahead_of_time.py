"""Compiles a model, for one set of shapes, into an object file and its C header."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from recurro.compiler.export.c_header import MAX_IDENTIFIER, HeaderTensor, step_declaration, write_header
from recurro.compiler.pipeline import Request, Unit, run_passes
from recurro.compiler.transfers import elements_of
from recurro.compiler.variants.legality import fault_of_declared, fault_of_value, reasons_against
from recurro.compiler.variants.partition import is_stored
from recurro.engines.cpu import CpuEngine
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.standalone import Standalone, write_standalone
from recurro.errors import InputError, NeedsDataError, UnsupportedError
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.signature import Port
from recurro.ir.source import Source
from recurro.ops.composite import describe


@dataclass(frozen=True)
class ObjectAndHeader:
    """A model compiled for C. `fixed` names the inputs that became constants of the code."""

    object: Standalone
    header: str
    declaration: str
    machine: str
    fixed: list[str]


def compile_object(
    source: Source,
    feeds: Mapping[str, Array],
    *,
    fixed: Collection[str],
    made_up: Collection[str],
    states: Mapping[str, str],
    target: Target,
    name: str,
    precision: str | None = None,
) -> ObjectAndHeader:
    """Compiles a source for the shapes of `feeds`.

    The `fixed` feeds become constants, as does one whose values shape the code, unless those were `made_up`.
    `states` maps an output to the input that it feeds.
    """
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{MAX_IDENTIFIER - 1}}}", name):
        raise InputError(f"expected a C identifier of at most {MAX_IDENTIFIER} characters, got {name!r:.80}")
    _check_native(source)
    names = [info.name for info in source.inputs]
    baked = {n: feeds[name] for n, name in enumerate(names) if name in fixed}
    target = target.without_matrix_unit()  # An object cannot ask the operating system for it.
    unit = _lowered(source, feeds, baked, made_up, precision, target)
    signature, program = unit.signature, unit.program
    assert program is not None
    constants = [n for n, port in enumerate(signature.inputs) if n in baked or port.values is not None]
    outputs = {port.name: n for n, port in enumerate(signature.outputs)}
    pairs = {outputs[output]: names.index(fed) for output, fed in states.items()}
    for output, fed in pairs.items():
        _check_state(signature.outputs[output], signature.inputs[fed], fed in constants)
    parameters = [n for n in range(len(names)) if n not in (*constants, *pairs.values())]
    built = write_standalone(program, signature, target, name, parameters, pairs)
    tensors = [
        *(_tensor(signature.inputs[n], "input") for n in parameters),
        *(_tensor(port, "output") for n, port in enumerate(signature.outputs) if n not in pairs),
        *(_tensor(signature.inputs[n], "state", offset) for n, offset in built.state_offsets.items()),
    ]
    machine = f"{target.triple} ({target.cpu})"
    header = write_header(name, machine, built, tensors)
    return ObjectAndHeader(
        built, header, step_declaration(name, tensors), machine, [names[n] for n in constants]
    )


def _check_native(source: Source) -> None:
    graph = source.graph.pruned()
    faults = {n.outputs[0]: fault_of_value(n.attributes["value"]) for n in graph.nodes if is_stored(n)}
    for info in source.inputs:
        if fault := fault_of_declared(info):
            raise UnsupportedError(
                f"an object takes only tensors of numbers, and input {info.name!r} {fault}"
            )
    for node, reasons in reasons_against(graph, faults).items():
        raise UnsupportedError(f"an object cannot hold the {describe(node)}: {'; '.join(reasons)}")


def _lowered(
    source: Source,
    feeds: Mapping[str, Array],
    baked: Mapping[int, Array],
    made_up: Collection[str],
    precision: str | None,
    target: Target,
) -> Unit:
    ports = [Port(x.name, DType.of(feeds[x.name].dtype), feeds[x.name].shape) for x in source.inputs]

    def read(position: int) -> list[int]:
        name = ports[position].name
        if name in made_up:
            raise InputError(f"input {name!r} shapes the code, so an object needs its value")
        return elements_of(feeds[name], None)

    try:
        request = Request(source, ports, {}, read, baked)
        return run_passes(request, precision=precision, engine=lambda: CpuEngine(1, target), emits=False)
    except NeedsDataError as error:
        advice = f"give the values of {sorted(error.inputs)}" if error.inputs else "a plan has no such limit"
        raise UnsupportedError(f"an object needs every size to be fixed, but {error}; {advice}") from None


def _check_state(output: Port, fed: Port, is_constant: bool) -> None:
    if is_constant:
        raise InputError(f"input {fed.name!r} is fixed to a value, so it cannot be a state")
    if (output.dtype, output.shape) != (fed.dtype, fed.shape):
        raise InputError(
            f"state: output {output.name!r} is {output.dtype}{list(output.shape)}, "
            f"but input {fed.name!r} is {fed.dtype}{list(fed.shape)}"
        )


def _tensor(port: Port, role: str, offset: int | None = None) -> HeaderTensor:
    return HeaderTensor(port.name, role, port.dtype, tuple(evaluate(dim, {}) for dim in port.shape), offset)
