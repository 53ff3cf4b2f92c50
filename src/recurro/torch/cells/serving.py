"""Finds the trace that serves an eager call of a `Recurrent`, with a rehearsal only where one is needed."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from recurro.bounded import with_item
from recurro.frontends.torch import internals
from recurro.frontends.torch.effects.routes import FirstStepDiffers, Interrupted
from recurro.frontends.torch.leftovers import KeptValues
from recurro.frontends.torch.nests import Nest, rebuild, replacing, tensors_in
from recurro.frontends.torch.parametrizations import parametrized
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.scans import WideningError
from recurro.frontends.torch.sketch import hint_of
from recurro.frontends.torch.survey import Survey
from recurro.torch.cells.keeping import fill_kept, leaving, take_back
from recurro.torch.repeats import KeptTrace, KnownCall, form_of
from recurro.torch.running.boundary import Boundary
from recurro.torch.running.eager import run, run_again
from recurro.torch.short_calls import ShortCalls
from recurro.torch.traces import Traces, arguments_of

_MAX_FORMS = 1024


class Service(NamedTuple):
    """A call's trace and the inputs of its program. With a `name`, `repeated` can take the next such call."""

    entry: KeptTrace
    inputs: list[torch.Tensor]
    name: Hashable = None
    #: Whether the cell puts the next state into the list or the dict that it was given.
    updates_state: bool = False
    leftovers: KeptValues = KeptValues()


def repeated(layer: Any, given: tuple[Any, ...]) -> Any:
    """The results of a call that is just like an earlier one, and else None.

    `given` is (x, state, static, lengths).
    """
    traces, cell = layer._traces, layer._modules.get("cell")  # A module's `__getattr__` is slow.
    cell = layer.cell if cell is None else cell
    for repeat in traces.repeats.known:
        if inputs := repeat.test(cell, given):
            name, boundary = _name_of(layer, repeat), repeat.entry.boundary
            inputs, draws = (
                boundary.inputs(repeat.with_numbers(inputs, repeat.numbers), with_empty_key=True),
                boundary.draws,
            )
            if results := run_again(name, inputs, draws) or run_again(name, _distinct(inputs), draws):
                traces.use(repeat.entry)
                return leaving(
                    repeat.leftovers, rebuild(repeat.entry.trace.results, iter(boundary.outputs(results)))
                )
    return None


def serve(
    layer: Any, given: tuple[Any, ...], nest: Nest, tensors: list[torch.Tensor], is_first: bool = True
) -> Service:
    """`given` has this `nest` and these `tensors`. It raises `Interrupted` if the cell needs a plain loop.

    If the call `is_first`, it is a user's own, and no step of it has run.
    """
    traces: Traces = layer._traces
    form = form_of(arguments_of(layer, nest, tensors), tensors, layer.batch_first)
    if (found := traces.repeats.find(layer.cell, given, form)) is not None:
        return _service_of(layer, *found)
    if is_first and form in traces.uneven:
        raise FirstStepDiffers(traces.uneven[form])
    looks = traces.repeats.wants_a_look(form)
    if not looks and (found := traces.repeats.find_renumbered(layer.cell, given, nest, form)) is not None:
        return _service_of(layer, *found)
    _initialise(layer, given)
    # Under torch.export the tensors are fake, and so would be any that the cell kept.
    is_fake = isinstance(tensors[0], internals.TRACED)
    try:
        with parametrized(layer.cell):
            survey, entry, chosen = _traced(layer, nest, tensors, is_fake, looks)
    except Interrupted as interruption:
        traces.obstacle, traces.short_calls = str(interruption), None
        if isinstance(interruption, FirstStepDiffers) and form is not None:
            traces.uneven = with_item(traces.uneven, form, str(interruption), _MAX_FORMS)
        raise
    held = [chosen.operands[n] for n in entry.trace.places]
    if repeat := traces.repeats.note(layer.cell, given, form, survey, entry, chosen, looks):
        return _service_of(layer, repeat, tensors + held)
    if not is_fake and (traces.short_calls is None or traces.short_calls.key != entry.program.key):
        traces.short_calls = ShortCalls(
            entry.program.key, held, len(chosen.script.calls), bool(survey.leftovers.slots)
        )
    return Service(
        entry, tensors + held, None, chosen.updates_state, KeptValues() if is_fake else survey.leftovers
    )


def results_of(
    key: str, boundary: Boundary, results: Nest, inputs: list[torch.Tensor], name: Hashable = None
) -> Any:
    """Runs a program whose outputs are the tensors of `results`, and gives those in that form."""
    outputs = run(key, boundary.inputs(on_one_device(inputs)), name)
    return rebuild(results, iter(boundary.outputs(outputs)))


def on_one_device(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """As in torch's own ops, a scalar on the host may meet tensors anywhere."""
    device = inputs[0].device
    return [x if x.ndim else x.to(device) for x in inputs]


def _service_of(layer: Any, repeat: KnownCall, inputs: list[torch.Tensor]) -> Service:
    layer._traces.use(repeat.entry)
    layer._traces.short_calls = None
    return Service(repeat.entry, _distinct(inputs), _name_of(layer, repeat), leftovers=repeat.leftovers)


def _name_of(layer: Any, repeat: KnownCall) -> Hashable:
    """With the types of its tensors, this decides the form of a call."""
    autocast = torch.get_autocast_dtype(repeat.device)
    return repeat.token, layer.reverse, layer.batch_first, torch.get_default_dtype(), autocast


def _distinct(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A call is remembered only if no tensor comes twice, as one often does in a first state."""
    first = {id(x): n for n, x in reversed(list(enumerate(tensors)))}
    return [x if first[id(x)] == n else x.view_as(x) for n, x in enumerate(tensors)]


def _traced(
    layer: Any, nest: Nest, tensors: list[torch.Tensor], is_fake: bool, looks: bool
) -> tuple[Survey, KeptTrace, Rehearsal]:
    traces: Traces = layer._traces
    steps = hint_of(tensors[0].shape[layer.batch_first])
    # Once a cache is filled the cell reads from it, as it will if a checkpoint runs this call again.
    for _ in range(2):
        survey = Survey(traces.repertoire, careful=is_fake or looks)
        try:
            found = traces.find(layer, nest, tensors, survey, steps)
        except BaseException as error:
            take_back(survey)
            if isinstance(error, WideningError):
                raise FirstStepDiffers("a state that changes its shapes") from None
            raise
        if is_fake:
            take_back(survey)
        survey.commit()
        fill_kept(survey.rehearsals)
        if is_fake or not survey.has_filled_a_cache:
            break
    return survey, *found


def _initialise(layer: Any, given: tuple[Any, ...]) -> None:
    """Lazy modules make their weights in a step with data."""
    if not layer._traces.entries and any(
        isinstance(x, LazyModuleMixin) and x.has_uninitialized_params() for x in layer.modules()
    ):
        x, state, static, _ = replacing(given, tensors_in(given))
        with torch.no_grad():
            layer.cell(
                replacing(x, [y.select(int(layer.batch_first), 0) for y in tensors_in(x)]), state, *static
            )
