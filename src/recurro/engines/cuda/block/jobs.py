"""Finds the loops that become one kernel, and makes its job."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.emit import generate_blocks
from recurro.engines.cuda.block.schedule import choose_schedule
from recurro.engines.cuda.block.steps import is_elementwise, most
from recurro.engines.cuda.block.tasks import tasks_in
from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.jobs import Job
from recurro.ir.dtype import DType
from recurro.lower.kernels import Branch, Loop, Recurrence, Step, all_steps, loaded, stored
from recurro.lower.scalar import Buffer, extent

#: No buffer of a block has more elements than this.
_LARGEST = 1 << 22


def in_blocks(steps: Sequence[Step]) -> dict[Loop, set[Buffer]]:
    """The loops of which a block can take each pass, each with its buffers that are not a block's own."""
    loops = [step for step in all_steps(steps) if isinstance(step, Loop) and step.kind == "items"]
    found = {}
    for loop in loops:
        inside, read, written = set(all_steps([loop])), set(loaded(loop)), stored(loop)
        others = (x for x in all_steps(steps) if x not in inside and inside.isdisjoint(all_steps([x])))
        elsewhere = {buffer for step in others for buffer in (*loaded(step), *stored(step))}
        own = {x for x in written if x.role == "scratch" and x not in elsewhere and x in read}
        if all(most(x.size) <= _LARGEST for x in own) and all(map(_suits_block, inside)):
            found[loop] = {*read, *written} - own
    return found


def _suits_block(step: Step) -> bool:
    if isinstance(step, Loop):
        return step.condition is None
    return is_elementwise(step) if isinstance(step, Recurrence) else not isinstance(step, Branch)


def block_jobs(loop: Loop, outer: Collection[Buffer], context: CudaContext) -> list[Job]:
    """Beside products of bfloat16, an exponential need not be exact in its last bits."""
    schedule = choose_schedule(loop.steps, outer, typical(extent(loop.counter)), context)
    is_rough = any(term.dtype is DType.BF16 for task in tasks_in(schedule.parts) for term in task.terms)
    namespaces = {"mul": "quick", "exp": "rough" if is_rough else "op"}
    return [generate_blocks(loop, schedule, replace(context, namespaces=namespaces))]
