"""Asks the installed ONNX Runtime what it makes of a session's options, providers and model."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from recurro.errors import UnsupportedError
from recurro.frontends.model_file import Summary
from recurro.plan.cache import DiskCache, digest_of
from recurro.session.descriptions import NodeArg
from recurro.session.options import WRITING_OPTIONS, entry_of
from recurro.session.providers import CPU, CUDA
from recurro.session.sharing import Shared

#: It runs only nodes that call Azure's services. Builds for the CPU list it first.
_AZURE = "AzureExecutionProvider"
#: The configuration entries that make ONNX Runtime read or write other files.
_FILE_ENTRIES = (
    "ep.context_enable",
    "session.collect_node_memory_stats_to_file",
    "session.model_external_initializers_file_folder_path",
)
#: An ONNX model whose one node is `y = RandomUniform <shape = [2]> ()`. Building it would import onnx.
_TWO_DRAWS = (
    b'\x08\x08:*\n \x12\x01y"\rRandomUniform*\x0c\n\x05shape@\x02\xa0\x01\x07\x12\x01gb\x03\n\x01yB\x02\x10\r'
)


def check_options(options: Any) -> None:
    """Refuses options that only ONNX Runtime can honour."""
    for name in WRITING_OPTIONS:
        if getattr(options, name, None):
            raise UnsupportedError(f"its options use {name}")
    for key in _FILE_ENTRIES:
        if options is not None and entry_of(options, key) not in (None, "", "0"):
            raise UnsupportedError(f"its options use {key}")


def refuse_if_available(provider: str) -> None:
    """Refuses a provider that recurro lacks, unless ONNX Runtime would pass over it too."""
    if provider != _AZURE and provider in importlib.import_module("onnxruntime").get_available_providers():
        lack = "finds no GPU, or lacks its cuda extra" if provider == CUDA else "does not have that provider"
        raise UnsupportedError(f"it asks for {provider}, and recurro {lack}")


def probe(open_stub: Callable[[], Any], device: str, summary: Summary) -> Any:
    """Opens a session of a model's stub, and refuses what that shows to be beyond recurro.

    Options do not tell what was added to them, and the program may change them later. A session has a copy.
    """
    try:
        session = open_stub()
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UnsupportedError(f"its options or providers need more than recurro has: {error}") from error
    first = next(name for name in session.get_providers() if name != _AZURE)
    if first != CPU and not (first == CUDA and device != "cpu"):
        raise UnsupportedError(f"ONNX Runtime runs it on {first}")
    if session._read_config_from_model:
        raise UnsupportedError("its options are read from the model")
    if (given := session._sess_options_initial) is not None:
        native = session._sess
        if summary.locations:  # A session forgets the files in its options once it is initialised.
            native = type(native)(given, summary.stub, False, False)
        _refuse_replaced_weights(native.session_options, summary)
    return session


def ports_of(shared: Shared, stub: Any, open_model: Callable[[], Any]) -> list[list[NodeArg]]:
    """Gives the inputs, outputs and overridable initializers, with the shapes that ONNX Runtime infers.

    That takes one load of the model, which also raises what ONNX Runtime would. The answer is remembered.
    """
    key = digest_of(
        shared.identity,
        importlib.import_module("onnxruntime").__version__,
        stub.get_providers(),
        int(stub.get_session_options().graph_optimization_level),
        [x.shape for x in stub.get_inputs()],  # The options may have fixed some dims.
    )
    if key not in shared.ports:
        cache = DiskCache() if shared.identity else None
        if cache and (entry := cache.get(key)):
            shared.ports[key] = bytes(entry.root)
        else:
            session = open_model()
            sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
            shared.ports[key] = json.dumps([[(x.name, x.type, x.shape) for x in xs] for xs in sides]).encode()
            if cache:
                cache.put(key, lambda _: shared.ports[key])
    return [
        [NodeArg(name, type, tuple(shape)) for name, type, shape in side]
        for side in json.loads(shared.ports[key])
    ]


def entropy(open_session: Callable[..., Any]) -> int:
    """Draws from ONNX Runtime's generator, so that its `set_seed` makes recurro's draws repeat too."""
    (draws,) = open_session(_TWO_DRAWS, providers=[CPU]).run(None, {})
    return int.from_bytes(draws.tobytes())


def _refuse_replaced_weights(spare_options: Any, summary: Summary) -> None:
    """Options refuse a second tensor or file of one name, which is the only way to learn of the first."""
    value = importlib.import_module("onnxruntime").OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    calls: list[tuple[Any, ...]] = [("add_initializer", name, value) for name in set(summary.stored)]
    calls += [("add_external_initializers_from_files_in_memory", [x], [b"."], [1]) for x in summary.locations]
    for method, *arguments in calls:
        try:
            if hasattr(spare_options, method):
                getattr(spare_options, method)(*arguments)
        except RuntimeError:
            raise UnsupportedError(f"its options use {method}") from None
