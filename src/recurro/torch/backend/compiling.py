"""The function that `torch.compile(model, backend="recurro")` calls with each graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from recurro.errors import InputError
from recurro.passes.reroll.repeat import Repeat
from recurro.torch.backend.body import Refusal
from recurro.torch.backend.dynamo import let_loops_through
from recurro.torch.backend.functions import applies_function
from recurro.torch.backend.reading import read_flow
from recurro.torch.backend.reports import report_taken
from recurro.torch.backend.rolling import Rolling
from recurro.torch.backend.sinking import sink
from recurro.torch.backend.sites import Site
from recurro.torch.backend.writes import InPlaceWrites
from recurro.torch.backend.writing import FlowWriter

#: So many kinds of op may be refused one at a time. After that, one refusal leaves its whole loop to torch.
_PATIENCE = 6


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Gives a function that does what the graph does, with a fused scan for each of its unrolled loops."""
    if settings:
        raise InputError(f'backend="recurro" takes no {" and no ".join(settings)}')
    return _compiled(module, sinks=True) or _compiled(module, sinks=False) or module.forward


def _compiled(module: fx.GraphModule, *, sinks: bool) -> Callable[..., Any] | None:
    """None if it `sinks` work into steps that then stay with torch."""
    flow = read_flow(module)
    writes = InPlaceWrites(flow)
    sunk = sink(flow, writes) if sinks else []
    rolling = Rolling(flow, writes)
    for attempt in itertools.count():
        order = rolling.order()
        if len(set(order).intersection(sunk)) > len(sunk) // 2:
            return None
        if not any(isinstance(x, Repeat) for x in order) and not any(
            map(applies_function, module.graph.nodes)
        ):
            rolling.report(order)
            return module.forward  # type: ignore[no-any-return]
        writer = FlowWriter(flow, writes, order)
        if all([_is_recorded(site, rolling, attempt < _PATIENCE) for site in writer.sites]):  # noqa: C419
            break
    rolling.report(order)
    for site in writer.sites:
        report_taken(site.loop.line, site.loop.steps)
    return writer.printer.finish(module).forward  # type: ignore[no-any-return]


def _is_recorded(site: Site, rolling: Rolling, is_patient: bool) -> bool:
    try:
        site.record()
    except Refusal as refusal:
        step, at = site.repeat.steps[-1], refusal.position
        rolling.exclude([step[at]] if at is not None and is_patient else step, str(refusal))
        return False
    return True


let_loops_through(compile_graph)
