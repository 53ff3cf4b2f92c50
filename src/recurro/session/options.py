"""ONNX Runtime's option classes, and what recurro takes from them."""

import enum
import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn

from recurro.errors import InputError, UnsupportedError

#: The methods of `SessionOptions` that change what a model computes. recurro has none of them.
_CHANGING_METHODS = (
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_initializer",
    "add_provider",
    "add_provider_for_devices",
    "register_custom_ops_library",
)
#: The options that make ONNX Runtime write a file, each with the command that does the like.
WRITING_OPTIONS = {"enable_profiling": "bench", "optimized_model_filepath": "compile"}
_ALLOW_SPINNING = "session.intra_op.allow_spinning"


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Options for a session, with the fields of ONNX Runtime's.

    `intra_op_num_threads` and the config entry `session.intra_op.allow_spinning` take effect. The other
    tuning options are accepted and ignored.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = ExecutionOrder.DEFAULT
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Does nothing, because the first call compiles for every size, and tunes the code for its own."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Options for one call. No call starts while `terminate` is set, and the other fields are ignored."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def not_offered(name: str, instead: str = "") -> Any:
    """A method that ONNX Runtime has and recurro lacks."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"recurro does not offer ONNX Runtime's {name}{instead and ': '}{instead}")

    return refuse


for _name in _CHANGING_METHODS:
    setattr(SessionOptions, _name, not_offered(_name))


def threading_of(options: Any) -> tuple[int | None, bool]:
    """The thread count and whether idle threads may spin, from these options or ONNX Runtime's own."""
    if not hasattr(options, "intra_op_num_threads"):
        raise InputError(f"sess_options: expected SessionOptions, got {type(options).__name__}")
    threads = options.intra_op_num_threads
    if not hasattr(threads, "__index__"):
        raise InputError(f"intra_op_num_threads: expected an int, got {threads!r:.80}")
    return int(threads) if threads > 0 else None, entry_of(options, _ALLOW_SPINNING) != "0"


def entry_of(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def warn_of_unwritten_files(options: Any) -> None:
    for name, instead in WRITING_OPTIONS.items():
        if getattr(options, name):
            warnings.warn(f"recurro writes no file for {name}: see `recurro {instead}`", stacklevel=3)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no configuration entry {key!r}")  # As ONNX Runtime does.
    return entries[key]
