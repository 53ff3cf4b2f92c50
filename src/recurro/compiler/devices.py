"""Opens the engines that a model's options ask for."""

import re
from typing import TYPE_CHECKING, Any, TypeAlias

from recurro.compiler.options import Options
from recurro.engines.engine import NativeEngine
from recurro.errors import DeviceError, InputError, UnsupportedError
from recurro.ir.signature import Signature
from recurro.runtime import abi, machine
from recurro.runtime.executable import Executable
from recurro.runtime.native import NativeLoader
from recurro.runtime.uninterrupted import import_whole
from recurro.runtime.weights import WeightStore

if TYPE_CHECKING:
    from recurro.engines.cuda import CudaEngine
    from recurro.engines.reference import ReferenceEngine
    from recurro.engines.schedule import Scheduler

Engine: TypeAlias = "NativeEngine | ReferenceEngine"
PRECISIONS = ("fp32", "fp32-split", "tf32", "tf32-conv", "fp16", "bf16")
MAX_THREADS = 1024


class Engines:
    """The engines that the device and the placement name. The CPU's is imported only when it must compile."""

    def __init__(self, options: Options) -> None:
        device, threads, precision = options.device, options.threads, options.precision
        index = check_device(device, threads)
        if precision is not None and precision not in PRECISIONS:
            advice = "; recurro.quantize makes an int8 model" * (precision == "int8")
            raise InputError(
                f"precision: expected None or one of {list(PRECISIONS)}, got {precision!r:.80}{advice}"
            )
        self.default = device.partition(":")[0]
        names = {self.default, *(rule.engine for rule in options.placement)}
        #: The index of the GPU, if any node may go to one.
        self.gpu = index if "cuda" in names else None
        if precision in ("tf32", "tf32-conv") and self.gpu is None:
            raise UnsupportedError(
                f"precision {precision!r} is for a GPU's tensor cores, and not supported on {device}"
            )
        #: The CPU threads that the user has asked for, or 0.
        self.chosen_threads = min(threads or 0, abi.MAX_THREADS)
        self._loader = NativeLoader(threads, options.spinning)
        self.weights, self._precision = self._loader.weights, precision
        on_gpu = None if precision == "fp32-split" else precision  # A GPU splits unless it is told not to.
        self._cuda = None if self.gpu is None else _open_cuda(self.gpu, on_gpu, self.weights)
        self._schedule, self._profiled, self._open = options.schedule, options.profiled, dict[str, Engine]()

    def open(self, name: str | None = None) -> Engine:
        """The engine of that name, or by default the device's."""
        if (name := name or self.default) not in self._open:
            self._open.setdefault(name, self._new(name))
        return self._open[name]

    def scheduler(self) -> "Scheduler | None":
        """What offers the device's schedules. The reference engine has no choice of them."""
        if self.gpu is not None:
            from recurro.engines.cuda.knobs import CudaScheduler

            return CudaScheduler(self.gpu)
        if self.default != "cpu":
            return None
        import_whole("recurro.engines.cpu.knobs")
        from recurro.engines.cpu.knobs import CpuScheduler

        return CpuScheduler()

    def offers(self, name: str) -> frozenset[str]:
        """The features of this machine. Saved code runs if its needs are among them."""
        return self._cuda.offers if self._cuda and name == "cuda" else machine.offers()

    def description(self, name: str) -> tuple[object, ...]:
        """All that shapes an engine's code, besides the model, the options and the release."""
        processor = (machine.processor(), self._loader.threads) if name == "cpu" else ()
        return name, sorted(self.offers(name)), processor

    def load(self, name: str, signature: Signature, image: Any, kernels: int) -> Executable:
        if self._cuda and name == "cuda":
            return self._cuda.load(signature, image.launches, image.cubins)
        return self._loader.load(signature, image, kernels, None)

    def _new(self, name: str) -> Engine:
        if self._schedule and (scheduler := self.scheduler()):
            return scheduler.engine(*self._schedule)
        if self._cuda and name == "cuda":
            return self._cuda
        import_whole(f"recurro.engines.{name}")
        if name == "cpu":
            from recurro.engines.cpu import CpuEngine

            return CpuEngine(loader=self._loader, precision=self._precision, profiled=self._profiled)
        from recurro.engines.reference import ReferenceEngine

        return ReferenceEngine()


def check_device(device: Any, threads: Any) -> int:
    """Checks both without opening anything, and gives the index of the GPU that is named, or 0."""
    named = isinstance(device, str) and re.fullmatch(r"cpu|reference|cuda(?::([0-9]{1,9}))?", device)
    if not named:
        raise InputError(f"device: expected 'cpu', 'cuda', 'cuda:N' or 'reference', got {device!r:.80}")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads: expected None or an int from 1 to {MAX_THREADS}, got {threads!r:.80}")
    return int(named[1] or 0)


def _open_cuda(index: int, precision: str | None, weights: WeightStore | None = None) -> "CudaEngine":
    try:
        from recurro.engines.cuda import CudaEngine

        return CudaEngine(index, precision, weights=weights)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "cuda":
            raise
        raise DeviceError("device 'cuda' needs the cuda extra: pip install 'recurro[cuda]'") from None


def has_gpu(index: int) -> bool:
    try:
        _open_cuda(index, None)
    except DeviceError:
        return False
    return True
