"""Opens the engines that a model's options ask for."""

import re

from recurro.compiler.options import Options
from recurro.engines.engine import Engine
from recurro.engines.reference import ReferenceEngine
from recurro.errors import DeviceError, InputError, UnsupportedError

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
MAX_THREADS = 1024


class Engines:
    """One engine of each name in the device and the placement. Only those are imported."""

    def __init__(self, options: Options) -> None:
        device, threads, precision = options.device, options.threads, options.precision
        named = isinstance(device, str) and re.fullmatch(r"cpu|reference|cuda(?::([0-9]{1,9}))?", device)
        if not named:
            raise InputError(f"device: expected 'cpu', 'cuda', 'cuda:N' or 'reference', got {device!r:.80}")
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
            raise InputError(f"threads: expected None or an int from 1 to {MAX_THREADS}, got {threads!r:.80}")
        if precision is not None and precision not in PRECISIONS:
            raise InputError(f"precision: expected None or one of {list(PRECISIONS)}, got {precision!r:.80}")
        self.default = device.partition(":")[0]
        names = {self.default, *(rule.engine for rule in options.placement)}
        #: The index of the GPU, if any node may go to one.
        self.gpu = int(named[1] or 0) if "cuda" in names else None
        if precision not in (None, "fp32") and self.gpu is None:
            raise UnsupportedError(
                f"precision {precision!r} is not supported on {device}, which computes in float32 or wider"
            )
        self._threads = threads
        self._open: dict[str, Engine] = {} if self.gpu is None else {"cuda": _open_cuda(self.gpu, precision)}

    def __getitem__(self, name: str) -> Engine:
        if name not in self._open:
            self._open.setdefault(name, _open_cpu(self._threads) if name == "cpu" else ReferenceEngine())
        return self._open[name]


def _open_cpu(threads: int | None) -> Engine:
    from recurro.engines.cpu import CpuEngine

    return CpuEngine(threads)


def _open_cuda(index: int, precision: str | None) -> Engine:
    try:
        from recurro.engines.cuda import CudaEngine

        return CudaEngine(index, precision)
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
