"""A graph that is built for one device, and runs in the caller's buffers."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NoReturn

from recurro.api.arrays import stream_handle
from recurro.api.graph.binding import Binder
from recurro.api.graph.staging import Staging
from recurro.compiler.segments.report import Explanation, explain
from recurro.compiler.segments.segment import PlacedKernel
from recurro.compiler.variants.strided import GraphVariants, shapes_for
from recurro.engines.engine import KernelReport
from recurro.engines.schedule import Schedule
from recurro.errors import InputError, taking_memory
from recurro.ir.dims import MAX_SIZE


class BuiltGraph:
    """A compiled `Graph`, which runs in the caller's buffers. Threads may share it.

    `Graph.build` makes one. Its attributes `schedule` and `knobs` tell what it was compiled with.
    """

    def __init__(self, variants: GraphVariants, schedule: Schedule, knobs: Mapping[str, int]) -> None:
        self.schedule, self.knobs = schedule, {knob.name: knob.default for knob in schedule.knobs} | {**knobs}
        self._variants, self._translation = variants, variants.translation
        self._gpu = variants.store.engines.gpu
        self._binder = Binder(variants)
        self._first = variants.select()[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a built graph does not pickle: send the Graph, or recurro.compile(graph), which do")

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that `execute` needs, in a graph without named dims."""
        return self.workspace_size_for({})

    def workspace_size_for(self, sizes: Mapping[str, int]) -> int:
        """The bytes of scratch memory that `execute` needs when the named dims have these sizes."""
        names = list(self._translation.trial)
        if not isinstance(sizes, Mapping) or sizes.keys() != set(names):
            raise InputError(
                f"the workspace depends on the dims {names}: give workspace_size_for() a dict of them"
            )
        for name, size in sizes.items():
            if not isinstance(size, Integral) or not 0 <= int(size) <= MAX_SIZE:
                raise InputError(f"dim {name!r}: expected a size, got {size!r:.80}")
        shapes = shapes_for(self._translation, {name: int(size) for name, size in sizes.items()})
        compiled, values = self._variants.select(shapes)
        return compiled.executable.workspace_size(values)

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        """The kernels, each with a `name`, a `kind`, and a `note` on how it is scheduled."""
        return self._first.kernels

    def explain(self) -> Explanation:
        """Reports the kernels and where each node went, as `Model.explain` does."""
        kernels = [PlacedKernel(self._variants.store.engines.default, x) for x in self.kernels]
        return explain(self._translation.source.graph, kernels, {}, {})

    @taking_memory
    def execute(self, buffers: Mapping[int, Any], workspace: Any = None, stream: Any = None) -> None:
        """Reads the inputs' buffers and fills the outputs', which are given by uid.

        Given a `workspace`, it neither allocates nor waits. `stream` is the CUDA stream to work on.
        """
        binder = self._binder
        if stream is None:
            for fill in binder.fills:
                if fill(buffers, binder.uids, workspace):
                    return
        handle, has_gpu = stream_handle(stream), self._gpu is not None
        if handle is not None and not has_gpu:
            raise InputError("stream: expected None, since the graph is not on a GPU")
        arrays, forms = binder.opened(buffers, handle, has_gpu)
        binding = binder.binding(arrays, forms)
        staging = Staging(binder, binding, arrays, forms, self._gpu, handle)
        inputs, outputs = staging.ports()
        if workspace is None:
            binding.executable.run(inputs, binding.sizes, outputs, handle)
        else:
            memory = staging.workspace(workspace)
            binding.executable.run_in(memory, inputs, binding.sizes, outputs, handle)
        staging.finish()

    def synchronize(self) -> None:
        """Waits for work in flight on the GPU, and raises any fault that it found."""
        for variant in self._variants.cache.variants:
            variant.compiled.executable.synchronize()
