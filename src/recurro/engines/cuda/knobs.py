"""The schedules and knobs that the CUDA engine offers."""

from collections.abc import Iterator, Mapping

from recurro.engines.cuda.context import LOWERING_OPTIONS, CudaContext
from recurro.engines.cuda.engine import CudaEngine
from recurro.engines.cuda.launches import list_launches
from recurro.engines.schedule import AUTO, Knob, Schedule
from recurro.errors import UnsupportedError
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Signature
from recurro.lower.kernels import Recurrence, all_steps
from recurro.lower.program import lower
from recurro.runtime.cuda.driver.device import open_device

#: Each is named for the exchange that it asks of every recurrence. They go from the quickest to the slowest.
_EXCHANGES = {
    "block": "one block keeps the whole state of its rows",
    "cluster": "the blocks of a cluster exchange the state through shared memory",
    "grid": "blocks exchange the state through L2",
    "launch": "each step has kernels of its own",
}
_TILE_ROWS = Knob("tile_rows", 0, (0, 1, 2, 4, 8), "the rows in a tile of a recurrence; 0 is any")


class CudaScheduler:
    def __init__(self, index: int) -> None:
        self._index, self._target = index, open_device(index).target

    def offered(self, graph: IRGraph, signature: Signature) -> Iterator[Schedule]:
        program = lower(graph, signature, LOWERING_OPTIONS)
        recurs = any(isinstance(step, Recurrence) for step in all_steps(program.steps))
        knobs = (_TILE_ROWS,) if recurs else ()
        yield Schedule.of("cuda", AUTO, "the cost model chooses for each kernel", knobs)
        if not recurs:
            return
        usual = list_launches(program, CudaContext(self._target))[0].sources
        for name, description in _EXCHANGES.items():
            try:
                launches, _ = list_launches(program, CudaContext(self._target, None, _choices(name, {})))
            except UnsupportedError:
                continue
            if launches.sources != usual:
                yield Schedule.of("cuda", name, description, knobs)

    def engine(self, schedule: str, knobs: Mapping[str, int]) -> CudaEngine:
        return CudaEngine(self._index, None, _choices(schedule, knobs))


def _choices(schedule: str, knobs: Mapping[str, int]) -> dict[str, object]:
    wanted = {"exchange": schedule != AUTO and schedule, "rows": knobs.get(_TILE_ROWS.name)}
    return {field: value for field, value in wanted.items() if value}
