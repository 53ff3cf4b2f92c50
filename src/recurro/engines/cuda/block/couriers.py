"""Writes the work of the warps that copy a block's chunks in and out while the others compute.

A worker could not start copies far ahead: the fence that shows its stores to a group's tensor cores would
wait for them. Couriers meet the workers before each pass, and once after the last.
"""

from recurro.engines.cuda.block.spread import COPYING_THREADS
from recurro.engines.cuda.block.tasks import Passes
from recurro.engines.cuda.block.teams import BlockTeam
from recurro.lower.scalar import extent


def meet_couriers(team: BlockTeam) -> None:
    team.meet(0, team.schedule.threads + COPYING_THREADS)


def write_couriers(team: BlockTeam, passes: Passes) -> None:
    """Direct copies start as many passes ahead as their rings allow. The others wait in registers for one."""
    code, loop, rings = team.code, passes.loop, passes.rings
    writers = {task: team.writer(task) for task in passes.ahead}
    direct = [x for x in writers.values() if x.is_direct]
    held = {x: x.room(task.spread.rounds) for task, x in writers.items() if not x.is_direct}
    lead = max((team.schedule.rings[tile] for tile in rings), default=2) - 1

    def fetch(number: str) -> None:
        with code.in_pass(loop, number, if_any=True), team.in_rings(rings, number):
            for writer in direct:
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
