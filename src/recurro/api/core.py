"""The state of a compiled model, and the code that checks a call and sends it to the right runner."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from recurro.api.arrays import as_array, check_names, checked_input, require_dict, require_path
from recurro.bounded import with_item
from recurro.compiler.options import Options
from recurro.compiler.random_keys import KEY, Keys
from recurro.compiler.segments.lifted_segment import LiftedSegment
from recurro.compiler.segments.runner import Runner, with_defaults_fed
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.lazy_source import LazySource, lazy_source_of, once
from recurro.compiler.store.plans import Plan, loading
from recurro.compiler.transfers import fill, overlap
from recurro.compiler.variants.variant import no_short_way
from recurro.errors import InputError, PlanError, out_of_memory
from recurro.ir.source import Source
from recurro.plan.container import Kind, SectionWriter, from_bytes

if TYPE_CHECKING:
    from recurro.engines.cpu.machine.target import Target

#: A model keeps code for this many different sets of stored tensors that feeds replace.
MAX_OVERRIDE_SETS = 16


class ModelCore:
    """The internal side of a `Model`, which streams, pools, sessions and the command line work with.

    It has one `Runner` for each set of stored tensors that feeds have replaced. Threads may share it, and
    it pickles as a trusted plan.
    """

    def __init__(self, source: Source | LazySource, options: Options, store: CodeStore | None = None) -> None:
        """Without a `store`, all its code is compiled afresh."""
        #: The inputs, outputs and metadata, which are known without reading the graph.
        self.declared = lazy_source_of(source) if isinstance(source, Source) else _renewing(source)
        self.options, self.store = options, store or CodeStore(options)
        self.gpu = self.store.engines.gpu
        self.has_gpu = self.gpu is not None
        #: The runner of the latest call.
        self.runner = Runner(self.declared, self.store)
        self.runners = {frozenset[str](): self.runner}
        #: The native entry of the latest call's variant. It gives None for feeds that it does not take.
        self.short_way = self.runner.short_way
        self.keys = Keys()
        for replaced in dict.fromkeys(place.replaced for place in self.store.saved_places):
            if replaced:
                self._add_runner(frozenset(replaced))

    @property
    def source(self) -> Source:
        return self.declared.source()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs a call that has no buffers to fill and no CUDA stream, by the quickest way that takes it."""
        try:
            outputs = self.short_way(feeds)
            if outputs is None:
                outputs = self.runner.try_run(feeds)
                if outputs is None:
                    return self.run_checked(feeds, {}, None)
                self.follow(self.runner)
            return outputs
        except MemoryError as error:
            raise out_of_memory(error) from None

    def run_checked(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any], stream: int | None
    ) -> dict[str, Any]:
        """Runs any call, after checking its feeds and buffers in Python."""
        key = self.keys.one() if self.runner.is_random else None
        is_plain = key is not None and stream is None and type(feeds) is type(out) is dict and not out
        if is_plain and (outputs := self.runner.try_run({**feeds, KEY.name: key})):
            self.runner.latest_lifted = None
            return outputs
        names = [info.name for info in self.declared.outputs]
        if stream is not None and not self.has_gpu:
            raise InputError(f"stream: expected None, since the model is on {self.options.device}")
        runner, inputs = self.checked_feeds(feeds, stream)
        if runner.is_random:
            inputs.append(self.keys.one() if key is None else key)
        require_dict("out", out)
        check_names("out", out, "outputs", names)
        direct: dict[str, Any] = {}
        staged: dict[str, Any] = {}
        for name, given in out.items():
            buffer = as_array(f"out {name!r}", given, stream, self.has_gpu, writable=True)
            hosted = isinstance(buffer, np.ndarray)
            if hosted and not buffer.flags.writeable:
                raise InputError(f"out {name!r}: expected a writable array, got a read-only one")
            if (hosted and not buffer.flags.carray) or any(
                overlap(buffer, x) for x in (*inputs, *direct.values())
            ):
                staged[name] = buffer
            else:
                direct[name] = buffer
        outputs = dict(zip(names, runner.run(inputs, list(map(direct.get, names)), stream), strict=True))
        self.follow(runner)
        for name, buffer in staged.items():
            fill(name, buffer, outputs[name], stream)
        outputs.update(out)
        return outputs

    def checked_feeds(self, feeds: Mapping[str, Any], stream: int | None) -> tuple[Runner, list[Any]]:
        """The runner for these feeds, and its inputs in order."""
        require_dict("feeds", feeds)
        runner = self.runner_for(feeds, ())
        return runner, [checked_input(x, feeds.get(x.name), stream, self.has_gpu) for x in runner.inputs]

    def runner_for(self, feeds: Collection[str], held: Collection[str]) -> Runner:
        """Checks the names of the feeds, and finds their runner. The inputs in `held` need no feed."""
        source = self.declared
        replaced = frozenset(name for name in feeds if name in source.defaults)
        check_names(
            "feeds", (n for n in feeds if n not in replaced), "inputs", [x.name for x in source.inputs]
        )
        for info in source.inputs:
            if info.name not in feeds and info.name not in held and not info.optional:
                raise InputError(f"input {info.name!r} is missing: the feeds hold {list(feeds)}")
        return self.runners.get(replaced) or self._add_runner(replaced)

    def follow(self, runner: Runner, lifted: LiftedSegment | None = None) -> None:
        """Records which code ran last, so that `explain` shows it and the next call tries it first."""
        short_way = no_short_way if lifted else runner.short_way
        self.runner, self.short_way, runner.latest_lifted = runner, short_way, lifted

    def with_keys(self, keys: Keys) -> ModelCore:
        """A core with the same code and weights, whose random ops draw from `keys`."""
        if not self.runner.is_random:
            return self
        twin = object.__new__(ModelCore)
        vars(twin).update(vars(self), keys=keys)
        return twin

    def save(self, path: str | os.PathLike[str], cpus: Sequence[Target] = ()) -> None:
        """Writes a plan with code for `cpus`, or else for this machine."""
        require_path(path)
        writer = SectionWriter(Kind.PLAN)
        root = self._pack(writer, cpus)
        try:
            writer.save(path, root)
        except OSError as error:
            raise PlanError(f"cannot save {os.fspath(path)}: {error.strerror}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        writer = SectionWriter(Kind.PLAN)
        return _unpickled, (writer.to_bytes(self._pack(writer, ())), self.store.identity, self.store.jit)

    def _pack(self, writer: SectionWriter, cpus: Sequence[Target]) -> bytes:
        from recurro.compiler.export.saving import pack_plan

        return pack_plan(writer, self.source, self.options, self.runners.values(), cpus)

    def _add_runner(self, replaced: frozenset[str]) -> Runner:
        declared = lazy_source_of(with_defaults_fed(self.source, replaced))
        runner = Runner(declared, self.store, tuple(sorted(replaced)))
        self.runners = with_item(self.runners, replaced, runner, MAX_OVERRIDE_SETS)
        return runner


def _renewing(saved: LazySource) -> LazySource:
    def read() -> Source:
        from recurro.frontends.renewing import renewed

        return renewed(saved.source())

    return saved._replace(source=once(read))


def _unpickled(data: bytes, identity: str | None, jit: bool) -> ModelCore:
    """Whoever unpickles has trusted the data already."""
    name = "the pickled model"
    with loading(name):
        plan = Plan(from_bytes(data, Kind.PLAN), name)
        return ModelCore(
            plan.declared, plan.options, CodeStore(plan.options, identity, plan, trusted=True, jit=jit)
        )
