"""recurro and its peers as calls from NumPy arrays to fresh NumPy arrays, each at its best settings."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from recurro.bench.agreement import Arrays
from recurro.bench.contest import Contestant


def enter_recurro(model: Any, feeds: Arrays) -> Contestant:
    def call() -> Any:
        return model.run(feeds)

    return Contestant(call, call)


def onnxruntime_session(source: Path | bytes, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4  # its log would put a model's names on the terminal unescaped
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def enter_onnxruntime(source: Path | bytes, feeds: Arrays, threads: int) -> Contestant:
    session = onnxruntime_session(source, threads)
    names = [output.name for output in session.get_outputs()]
    call = partial(session.run, names, dict(feeds))
    return Contestant(call, lambda: dict(zip(names, call(), strict=True)))


def onnxruntime_inner_values(path: Path, feeds: Arrays, names: Sequence[str]) -> Arrays:
    """Those of the named values that nodes of the file's main graph give."""
    import onnx

    model = onnx.load(path, format="protobuf")
    made = {name for node in model.graph.node for name in node.output}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name in made)
    return (
        enter_onnxruntime(model.SerializeToString(), feeds, threads=1).answer() if model.graph.output else {}
    )


def openvino_request(
    source: Path | bytes, feeds: Arrays, threads: int, *, reshapes: bool = True, exact: bool = True
) -> tuple[Any, list[str]]:
    """Compiled for the shapes of `feeds`, if it `reshapes`. With it come its inputs' names, in its order.

    Unless it is `exact` it has its default precision, which on some CPUs is bf16.
    """
    # OpenVINO imports its converter if it can, and the converter sends telemetry.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(source)
    names = [min(port.names & feeds.keys()) for port in model.inputs]
    if reshapes:
        model.reshape(
            {index: openvino.PartialShape(list(feeds[name].shape)) for index, name in enumerate(names)}
        )
    settings = {
        **({"INFERENCE_PRECISION_HINT": "f32"} if exact else {}),
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # pinning would bind the thread that all contestants share
    }
    return core.compile_model(model, "CPU", settings).create_infer_request(), names


def enter_openvino(source: Path | bytes, feeds: Arrays, threads: int, *, exact: bool = True) -> Contestant:
    request, names = openvino_request(source, feeds, threads, exact=exact)
    call = partial(request.infer, {index: feeds[name] for index, name in enumerate(names)}, share_inputs=True)
    return Contestant(call, lambda: {name: array for port, array in call().items() for name in port.names})


def onnx_peers(source: Path | bytes, feeds: Arrays, threads: int) -> dict[str, Callable[[], Contestant]]:
    """The peers that run an ONNX file, not yet started."""
    return {
        "onnxruntime": partial(enter_onnxruntime, source, feeds, threads),
        "openvino": partial(enter_openvino, source, feeds, threads),
    }
