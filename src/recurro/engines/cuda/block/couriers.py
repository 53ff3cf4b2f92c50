"""Writes the work of the warps that copy a block's chunks in and out while the others compute.

A worker could not start copies far ahead: the fence that shows its stores to a group's tensor cores would
wait for them. Couriers meet the workers before each pass, and once after the last.
"""

from recurro.engines.cuda.block.copies import CopyWriter
from recurro.engines.cuda.block.spread import COPYING_THREADS
from recurro.engines.cuda.block.steps import most_points
from recurro.engines.cuda.block.tasks import Passes
from recurro.engines.cuda.block.teams import TaskTeam
from recurro.lower.scalar import extent

_MOST_HELD = 16


def meet_couriers(team: TaskTeam) -> None:
    team.meet(0, team.schedule.threads + COPYING_THREADS)


def write_couriers(team: TaskTeam, passes: Passes) -> None:
    """Copies start as many passes ahead as their rings allow. Small narrow ones wait one in registers."""
    code, loop, rings = team.code, passes.loop, passes.rings
    writers = [team.made(CopyWriter, task) for task in passes.ahead]
    held = {x: x.room(x.pieces) for x in writers if not x.is_direct and most_points(x.pieces) <= _MOST_HELD}
    lead = max((team.schedule.rings[tile] for tile in rings), default=2) - 1

    def fetch(number: str) -> None:
        with code.in_pass(loop, number, if_any=True), team.in_rings(rings, number):
            for writer in (x for x in writers if x not in held):
                writer.write()
        code.line("commit_copies();")

    def load(number: str) -> None:
        with code.in_pass(loop, number, if_any=True):
            for writer, room in held.items():
                writer.start(room)

    def send(number: str) -> None:
        with code.when(f"{number} >= 0"), code.in_pass(loop, number), team.in_rings(rings, number):
            for task in passes.behind:
                team.writer(task).write()

    load("0")
    with code.loop("first", lead) as number:
        fetch(number)
    with code.loop("pass", extent(loop.counter) + 1) as number:
        with code.in_pass(loop, number, if_any=True), team.in_rings(rings, number):
            for writer, room in held.items():
                writer.finish(room)
        code.line(f"wait_for_copies<{lead - 1}>();")
        meet_couriers(team)
        load(f"{number} + 1")
        fetch(f"{number} + {lead}")
        send(f"{number} - 1")
