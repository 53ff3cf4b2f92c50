"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from recurro.api.arrays import as_array, check_names, checked_input, require_dict, require_path, stream_handle
from recurro.api.streaming.pool import Pool
from recurro.api.streaming.states import States
from recurro.api.streaming.stream import Stream
from recurro.compiler.options import Options
from recurro.compiler.random_keys import KEY, Keys
from recurro.compiler.segments.lifts import LiftedSegment
from recurro.compiler.segments.runner import Runner, with_defaults_fed
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.lazy_source import LazySource, blueprint_of, once
from recurro.compiler.store.plans import Plan, loading
from recurro.compiler.transfers import fill, overlap
from recurro.compiler.variants.variant import no_short_way
from recurro.errors import InputError, PlanError, out_of_memory, taking_memory
from recurro.ir.dtype import Array
from recurro.ir.source import Source, TensorInfo
from recurro.plan.container import Kind, SectionWriter, from_bytes

if TYPE_CHECKING:
    from recurro.compiler.segments.report import Explanation
    from recurro.engines.cpu.machine.target import Target

#: A model keeps code for this many different sets of stored tensors that feeds replace.
MAX_OVERRIDE_SETS = 16
#: Copying this much into the user's buffers takes less time than the checks for writing straight into them.
MAX_COPIED_BYTES = 1 << 17


class Model:
    """Made by `recurro.compile` or `recurro.load`. Threads may share it, and it pickles."""

    def __init__(
        self, source: Source | LazySource, options: Options, supply: CodeStore | None = None
    ) -> None:
        """Without a `supply`, all its code is compiled afresh."""
        self._blueprint = blueprint_of(source) if isinstance(source, Source) else _renewing(source)
        self._options, self._supply = options, supply or CodeStore(options)
        self._gpu = self._supply.engines.gpu
        self._has_gpu = self._gpu is not None
        self._runner = Runner(self._blueprint, self._supply)
        self._runners = {frozenset[str](): self._runner}
        self._short_way = self._runner.short_way
        self._keys = Keys()
        for replaced in dict.fromkeys(place.replaced for place in self._supply.saved_places):
            if replaced:
                self._add_runner(frozenset(replaced))

    @property
    def inputs(self) -> list[TensorInfo]:
        """Each has a `name`, a NumPy `dtype` and a `shape`, in which an open dim is a string or None."""
        return list(self._blueprint.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """As the file declares them. A declared shape binds nothing."""
        return list(self._blueprint.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._blueprint.metadata)

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """The outputs by name, in the graph's order. The caller owns them.

        `out` holds buffers to fill, for any of the outputs. `stream` is the CUDA stream to work on.
        """
        try:
            if out is None and stream is None:
                outputs = self._short_way(feeds)
                if outputs is None:
                    outputs = self._runner.try_run(feeds)
                    if outputs is None:
                        return self._run_checked(feeds, {}, None)
                    self._follow(self._runner)
                return outputs
            if (
                stream is None
                and not self._has_gpu
                and _is_small(out)
                and (outputs := self._short_way(feeds))
            ):
                check_names("out", out, "outputs", outputs)
                for name, buffer in out.items():
                    fill(name, buffer, outputs[name], None)
                return outputs | out
            return self._run_checked(feeds, {} if out is None else out, stream_handle(stream))
        except MemoryError as error:
            raise out_of_memory(error) from None

    @taking_memory
    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Compiles for such feeds now, so that no later call has to."""
        runner, inputs = self._checked_feeds(feeds, None)
        runner.prepare(inputs)
        self._follow(runner)

    @taking_memory
    def explain(self) -> Explanation:
        """The kernels of the latest call, and where each node went. `.to_dict()` is the JSON form."""
        return self._runner.explain()

    def synchronize(self) -> None:
        """Waits for work in flight on the GPU, and raises any fault that it found."""
        for runner in self._runners.values():
            runner.synchronize()

    def stream(
        self,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        context: Mapping[str, int] | None = None,
    ) -> Stream:
        """A stream of frames, in which each output named in `state` feeds its input at the next push.

        States start at zero, or at `initial`. For each input named in `context`, that many trailing values of
        its last axis are put before the next frame.
        """
        return Stream(self, self._pairs(state), initial, context)

    @taking_memory
    def pool(
        self,
        capacity: int = 1024,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        context: Mapping[str, int] | None = None,
    ) -> Pool:
        """Up to `capacity` streams, of which one call advances any. The other arguments are `stream`'s."""
        return Pool(self, States(self.inputs, self._pairs(state), initial, context), capacity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a plan for `recurro.load`, with every variant so far. It appears whole or not at all."""
        self._save(path, ())

    def __reduce__(self) -> tuple[Any, ...]:
        writer = SectionWriter(Kind.PLAN)
        return _unpickled, (writer.to_bytes(self._pack(writer, ())), self._supply.identity, self._supply.jit)

    def __repr__(self) -> str:
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"<recurro.Model on {self._options.device}: {inputs} -> {outputs}>"

    @property
    def _source(self) -> Source:
        return self._blueprint.source()

    def _with_own_draws(self, entropy: int | None = None) -> Model:
        """A model with the same code and weights, whose random sequence starts afresh."""
        if not self._runner.is_random:
            return self
        twin = object.__new__(Model)
        vars(twin).update(vars(self), _keys=Keys(entropy))
        return twin

    def _pairs(self, state: Any) -> Mapping[str, str]:
        from recurro.api.streaming.state_pairs import METADATA_KEY, state_pairs

        is_open = state is None and METADATA_KEY not in self._blueprint.metadata
        outputs = self._runner.inferred_outputs() if is_open else self.outputs
        return state_pairs(state, self.inputs, outputs, self.metadata)

    def _follow_lifted(self, runner: Runner, segment: LiftedSegment) -> None:
        """`explain` shows that lifted call until the next `run`."""
        self._runner, self._short_way, runner.latest_lifted = runner, no_short_way, segment

    def _save(self, path: str | os.PathLike[str], cpus: Sequence[Target]) -> None:
        require_path(path)
        writer = SectionWriter(Kind.PLAN)
        root = self._pack(writer, cpus)
        try:
            writer.save(path, root)
        except OSError as error:
            raise PlanError(f"cannot save {os.fspath(path)}: {error.strerror}") from error

    def _pack(self, writer: SectionWriter, cpus: Sequence[Target]) -> bytes:
        from recurro.compiler.export.saving import pack_plan

        return pack_plan(writer, self._source, self._options, self._runners.values(), cpus)

    def _run_checked(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any], stream: int | None
    ) -> dict[str, Any]:
        key = self._keys.one() if self._runner.is_random else None
        is_plain = key is not None and stream is None and type(feeds) is type(out) is dict and not out
        if is_plain and (outputs := self._runner.try_run({**feeds, KEY.name: key})):
            self._runner.latest_lifted = None
            return outputs
        names = [info.name for info in self._blueprint.outputs]
        if stream is not None and not self._has_gpu:
            raise InputError(f"stream: expected None, since the model is on {self._options.device}")
        runner, inputs = self._checked_feeds(feeds, stream)
        if runner.is_random:
            inputs.append(self._keys.one() if key is None else key)
        require_dict("out", out)
        check_names("out", out, "outputs", names)
        direct: dict[str, Any] = {}
        staged: dict[str, Any] = {}
        for name, given in out.items():
            buffer = as_array(f"out {name!r}", given, stream, self._has_gpu, writable=True)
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
        self._follow(runner)
        for name, buffer in staged.items():
            fill(name, buffer, outputs[name], stream)
        outputs.update(out)
        return outputs

    def _checked_feeds(self, feeds: Mapping[str, Any], stream: int | None) -> tuple[Runner, list[Any]]:
        require_dict("feeds", feeds)
        runner = self._runner_for(feeds, ())
        return runner, [checked_input(x, feeds.get(x.name), stream, self._has_gpu) for x in runner.inputs]

    def _runner_for(self, feeds: Collection[str], held: Collection[str]) -> Runner:
        """Checks the names of the feeds. The inputs in `held` need none."""
        source = self._blueprint
        replaced = frozenset(name for name in feeds if name in source.defaults)
        check_names(
            "feeds", (n for n in feeds if n not in replaced), "inputs", [x.name for x in source.inputs]
        )
        for info in source.inputs:
            if info.name not in feeds and info.name not in held and not info.optional:
                raise InputError(f"input {info.name!r} is missing: the feeds hold {list(feeds)}")
        return self._runners.get(replaced) or self._add_runner(replaced)

    def _add_runner(self, replaced: frozenset[str]) -> Runner:
        blueprint = blueprint_of(with_defaults_fed(self._source, replaced))
        runner = Runner(blueprint, self._supply, tuple(sorted(replaced)))
        self._runners = dict([*self._runners.items(), (replaced, runner)][-MAX_OVERRIDE_SETS:])
        return runner

    def _follow(self, runner: Runner) -> None:
        self._runner, self._short_way, runner.latest_lifted = runner, runner.short_way, None


def _renewing(saved: LazySource) -> LazySource:
    def read() -> Source:
        from recurro.frontends.renewing import renewed

        return renewed(saved.source())

    return saved._replace(source=once(read))


def _unpickled(data: bytes, identity: str | None, jit: bool) -> Model:
    """Whoever unpickles has trusted the data already."""
    name = "the pickled model"
    with loading(name):
        plan = Plan(from_bytes(data, Kind.PLAN), name)
        return Model(
            plan.blueprint, plan.options, CodeStore(plan.options, identity, plan, trusted=True, jit=jit)
        )


def _is_small(out: Any) -> TypeGuard[dict[str, Array]]:
    return (
        type(out) is dict
        and all(type(buffer) is np.ndarray and buffer.flags.writeable for buffer in out.values())
        and sum(buffer.nbytes for buffer in out.values()) <= MAX_COPIED_BYTES
    )
