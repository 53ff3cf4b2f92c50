"""The function that `torch.compile(model, backend="recurro")` calls with each graph."""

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
from recurro.torch.backend.writes import InPlaceWrites
from recurro.torch.backend.writing import FlowWriter

#: So many kinds of op may be refused one at a time. After that, one refusal leaves its whole loop to torch.
_PATIENCE = 6


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Gives a function that does what the graph does, with a fused scan for each of its unrolled loops."""
    if settings:
        raise InputError(f'backend="recurro" takes no {" and no ".join(settings)}')
    flow = read_flow(module)
    writes = InPlaceWrites(flow)
    rolling, attempts = Rolling(flow, writes), 0
    while True:
        order, attempts = rolling.order(), attempts + 1
        if not any(isinstance(x, Repeat) for x in order) and not any(
            map(applies_function, module.graph.nodes)
        ):
            rolling.report(order)
            return module.forward  # type: ignore[no-any-return]
        writer, is_whole = FlowWriter(flow, writes, order), True
        for site in writer.sites:
            try:
                site.record()
            except Refusal as refusal:
                step, is_whole, at = site.repeat.steps[-1], False, refusal.position
                rolling.exclude(step if at is None or attempts > _PATIENCE else [step[at]], str(refusal))
        if is_whole:
            rolling.report(order)
            for site in writer.sites:
                report_taken(site.loop.line, site.loop.steps)
            return writer.printer.finish(module).forward  # type: ignore[no-any-return]


let_loops_through(compile_graph)
