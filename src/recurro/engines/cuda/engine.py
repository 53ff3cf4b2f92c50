"""The CUDA engine, which lowers a graph, lists its launches and loads them on a GPU."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from recurro.engines.cuda.context import LOWERING_OPTIONS, CudaContext
from recurro.engines.cuda.launches import list_launches
from recurro.engines.engine import Compiled
from recurro.errors import UnsupportedError
from recurro.ir.dtype import Array
from recurro.ir.signature import Signature
from recurro.lower.denormals import Denormals
from recurro.lower.kernels import Contraction, Program, Recurrence, Rewrites
from recurro.lower.rewrite.setup import Setup
from recurro.runtime.cuda.commands import CudaImage, LaunchList
from recurro.runtime.cuda.driver.device import open_device
from recurro.runtime.cuda.driver.handles import Owned
from recurro.runtime.cuda.executable import CudaExecutable
from recurro.runtime.cuda.nvrtc import compile_cubin
from recurro.runtime.weights import WeightStore, array_digest

_PRECISIONS = (None, "fp32", "tf32", "tf32-conv", "fp16", "bf16")


class CudaEngine:
    """`precision` is that of the factors in large float32 products and in recurrences. Sums stay float32.

    `choices` gives the values that some fields of each recurrence's `Schedule` must have.
    """

    name = "cuda"
    rewrites: Rewrites = MappingProxyType({})

    def __init__(
        self,
        index: int = 0,
        precision: str | None = None,
        choices: Mapping[str, object] | None = None,
        weights: WeightStore | None = None,
    ) -> None:
        if precision not in _PRECISIONS:
            raise UnsupportedError(f"the cuda engine has no precision {precision!r}")
        self._device, self._precision = open_device(index), precision
        target = self._device.target
        self.lowering = replace(LOWERING_OPTIONS, blocks=target.processors, block_bytes=target.shared_bytes)
        self._choices, self._weights = dict(choices or {}), weights or WeightStore()
        self._uploaded: weakref.WeakValueDictionary[str, Owned] = weakref.WeakValueDictionary()

    def compile(self, program: Program, signature: Signature) -> Compiled:
        denormals = Denormals(program, signature)
        context = CudaContext(
            self._device.target,
            self._precision,
            self._choices,
            exact_sigmoids=denormals.keeps("sigmoid", Recurrence),
            exact_exponentials=denormals.keeps("exp", Recurrence),
            exact_loop_sigmoids=denormals.keeps("sigmoid", Contraction),
        )
        setup = Setup(program, signature)
        launches, kernels = list_launches(setup.program, context, setup)
        launches = replace(launches, constants=tuple(map(self._weights.keep, launches.constants)))
        executable, code = self.load(setup.signature, launches, {}), "\n".join(launches.sources.values())
        own = setup.own and self.compile(*setup.own)
        return Compiled(executable, kernels, code, lambda: self._image(launches), setup=own)

    @property
    def offers(self) -> frozenset[str]:
        """Schedules count on all that is known of the GPU, so code runs only on one just like it."""
        return frozenset({repr(self._device.target)})

    def load(self, signature: Signature, launches: LaunchList, cubins: Mapping[str, bytes]) -> CudaExecutable:
        """Compiles the functions that have no cubin."""
        with self._device.current():
            constants = list(map(self._upload, launches.constants))
        return CudaExecutable(self._device, signature, launches, constants, cubins)

    def _image(self, launches: LaunchList) -> CudaImage:
        target = self._device.target
        cubins = {name: compile_cubin(source, target.capability) for name, source in launches.sources.items()}
        return CudaImage(
            launches, cubins, f"sm_{target.capability} with {target.processors} SMs", self.offers
        )

    def _upload(self, constant: Array) -> Owned:
        """Variants that pack a weight in the same way share it."""
        digest = array_digest(constant)
        if (memory := self._uploaded.get(digest)) is None:
            memory, stream = self._device.reserve(constant.nbytes), self._device.own_stream.handle
            self._device.upload(memory.handle, constant, stream)
            self._device.wait(stream)
            self._uploaded[digest] = memory
        return memory
