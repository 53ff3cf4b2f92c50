"""The function that `torch.compile(model, backend="recurro")` calls with each graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from recurro.errors import InputError
from recurro.passes.reroll.repeat import Repeat
from recurro.torch.backend.choosing.rolling import Rolling
from recurro.torch.backend.choosing.sinking import sink
from recurro.torch.backend.dynamo import let_loops_through
from recurro.torch.backend.looping.body import Refusal
from recurro.torch.backend.reading.functions import applies_function
from recurro.torch.backend.reading.reader import read_flow
from recurro.torch.backend.reading.writes import InPlaceWrites
from recurro.torch.backend.reports import report_left, report_taken
from recurro.torch.backend.writing.sites import Site
from recurro.torch.backend.writing.writer import FlowWriter

#: So many kinds of op may be refused one at a time. After that, one refusal leaves its whole loop to torch.
_PATIENCE = 6


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Gives a function that does what the graph does, with a fused scan for each of its unrolled loops."""
    if settings:
        raise InputError(f'backend="recurro" takes no {" and no ".join(settings)}')
    return _rolled(module).forward  # type: ignore[no-any-return]


def _rolled(module: fx.GraphModule) -> fx.GraphModule:
    """The module itself, if it has nothing to gain. The regions of its checkpoints are replaced in place."""
    reports = True
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            region = getattr(module, name := node.args[0].target)
            if (rolled := _rolled(region)) is not region:
                rolled.meta, reports = region.meta, False  # A loop over such regions is no loss.
                setattr(module, name, rolled)
    with_sinking = _rewritten(module, sinks=True, reports=reports)
    return _rewritten(module, sinks=False, reports=reports) if with_sinking is None else with_sinking


def _rewritten(module: fx.GraphModule, *, sinks: bool, reports: bool) -> fx.GraphModule | None:
    """None if it `sinks` work into steps that then stay with torch."""
    flow = read_flow(module)
    writes = InPlaceWrites(flow)
    sunk = sink(flow, writes) if sinks else []
    rolling, has_functions = Rolling(flow, writes), any(map(applies_function, module.graph.nodes))
    for attempt in itertools.count():
        order = rolling.order()
        if len(set(order).intersection(sunk)) > len(sunk) // 2:
            return None
        gains = has_functions or any(isinstance(x, Repeat) for x in order)
        writer = FlowWriter(flow, writes, order) if gains else None
        sites = writer.sites if writer else []
        if all([_is_recorded(site, rolling, attempt < _PATIENCE) for site in sites]):  # noqa: C419
            break
    if reports and (left := rolling.left(order)):
        report_left(*left)
    for site in sites:
        report_taken(site.loop.line, site.loop.steps)
    return writer.printer.finish(module) if writer else module


def _is_recorded(site: Site, rolling: Rolling, is_patient: bool) -> bool:
    try:
        site.record()
    except Refusal as refusal:
        step, at = site.repeat.steps[-1], refusal.position
        rolling.exclude([step[at]] if at is not None and is_patient else step, str(refusal))
        return False
    return True


let_loops_through(compile_graph)
