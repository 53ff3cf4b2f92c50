"""Joins small maps that do not depend on each other into one launch, in which each has its own blocks.

Such a map takes the GPU less time than its launch takes the host.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recurro.engines.cuda.jobs import Chunked, Generated, Job
from recurro.engines.cuda.writer import CudaWriter
from recurro.ir.dims import Dim, maximum
from recurro.lower.footprint import Footprint
from recurro.lower.scalar import Buffer
from recurro.runtime.cuda.commands import BySize, Multiply, Repetition

_MOST_MAPS = 16
#: A map is moved ahead past at most this many launches, since its result takes memory from then on.
_REACH = 48


@dataclass
class _Launch:
    """The jobs of one launch, with the number of its step. If it `is_shared`, they are small maps."""

    step: int
    jobs: list[Job]
    footprint: Footprint
    is_shared: bool

    def must_precede(self, later: "_Launch") -> bool:
        """Plain maps that store to one buffer fill different parts of it."""
        ours, theirs = self.footprint, later.footprint
        return (ours.feeds(theirs) or theirs.feeds(ours)) if self.is_shared else ours.conflicts(theirs)


def with_shared_launches(steps: Sequence[Sequence[Job]]) -> list[list[Job]]:
    """The jobs of each step, where each small map has joined the earliest launch of such maps that it can."""
    launches: list[_Launch] = []
    for step, job in ((n, job) for n, jobs in enumerate(steps) for job in jobs):
        new, chosen = _launch_of(step, job), None
        if isinstance(job, Generated) and new.is_shared:
            # A size that is not known may turn out large.
            for earlier in reversed(launches[-_REACH if isinstance(job.blocks, int) else -1 :]):
                if earlier.must_precede(new):
                    break
                chosen = earlier if earlier.is_shared and len(earlier.jobs) < _MOST_MAPS else chosen
        if chosen is None:
            launches.append(new)
        else:
            chosen.jobs.append(job)
            chosen.footprint.add(new.footprint)
    result: list[list[Job]] = [[] for _ in steps]
    for launch in launches:
        result[launch.step].append(_joined(launch.jobs) if launch.jobs[1:] else launch.jobs[0])
    return result


def _launch_of(step: int, job: Job) -> _Launch:
    launch = _Launch(step, [job], Footprint(), isinstance(job, Generated) and job.write is not None)
    for inner in _leaves(job):
        if isinstance(inner, Generated):
            launch.footprint.add(Footprint(set(inner.buffers).difference(inner.stored), inner.stored))
        else:
            launch.footprint.add(Footprint((inner.operand.place, inner.weights.place), [inner.result.place]))
    return launch


def _leaves(job: Job) -> Iterator[Generated | Multiply[Buffer]]:
    match job:
        case BySize(_, parts) | Chunked(_, _, parts):
            yield from (leaf for _, jobs in parts for inner in jobs for leaf in _leaves(inner))
        case Repetition(_, _, jobs):
            yield from (leaf for inner in jobs for leaf in _leaves(inner))
        case _:
            yield job


def _joined(jobs: Sequence[Job]) -> Generated:
    code = CudaWriter()
    first: Dim = 0
    for job in jobs:
        assert isinstance(job, Generated) and job.write is not None
        end = first + maximum(job.blocks, 0)
        with code.when(f"blockIdx.x < {code.index(end)}"):
            job.write(code, f"(blockIdx.x - {code.index(first)})")
            code.line("return;")
        first, geometry = end, job.geometry
    return code.finish("maps", ["runs"], geometry, first, "")
