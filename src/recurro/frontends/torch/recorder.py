"""Runs torch code on fake tensors, and writes each op that it dispatches into a sketch.

The fake tensors are all on the CPU, wherever the real ones are, so a cell has one trace for every device.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch._C._functorch import maybe_current_level
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_map_only

from recurro.errors import UnsupportedError
from recurro.frontends.torch.lines import Line, calling_line
from recurro.frontends.torch.memory import FakeMemory
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.picks import SIZE_QUESTIONS, Picks
from recurro.frontends.torch.rules import REWRITES, RULES, VIEWS, OpCall
from recurro.frontends.torch.rules.complex_numbers import COMPLEX_RULES, meets_complex
from recurro.frontends.torch.rules.indexing import MASKED, refuse_masks
from recurro.frontends.torch.rules.rewrites import fake_slice
from recurro.frontends.torch.rules.views import DETACHED, lenses_of, unrecorded
from recurro.frontends.torch.sketch import Size, Sketch, Term, array_of, dtype_of
from recurro.ir.graph import Origin, Value

T = TypeVar("T")

PACKED = "the sizes of a PackedSequence depend on the data; give lengths to a Recurrent"
_NEEDS_VALUE = "it needs a tensor's value in Python, which a compiled loop does not have; use torch.where"
NO_AUTOGRAD = "autograd does not see inside a compiled loop"
_REFUSED = {
    **dict.fromkeys(("numpy", "__array__", "tolist", "data_ptr"), _NEEDS_VALUE),
    **dict.fromkeys(("register_hook", "retain_grad", "backward", "grad"), NO_AUTOGRAD),
    "_pack_padded_sequence": PACKED,
}
_OWN_GENERATOR = "generator= is not supported; leave it out, or draw outside the cell and pass that in x"


class _Active(threading.local):
    recorder: Recorder | None = None
    is_rehearsing = False


active = _Active()
# A fake tensor logs each error with its traceback, before it raises it.
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda _: active.recorder is None)


def is_exporting() -> bool:
    """Whether the running code is being recorded, for a file or as a part of a cell, without our ops."""
    if torch.compiler.is_dynamo_compiling():
        return False
    is_recording = active.recorder is not None or active.is_rehearsing
    # Asking `torch.onnx` costs as much as a small layer, and it exports only by these two means.
    return (
        is_recording
        or torch.jit.is_tracing()
        or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())
    )


class StateListener:
    """Hears of each recurrence that is not inside another."""

    def begin(self, first: list[torch.Tensor], steps: Size, looks_ahead: bool) -> list[torch.Tensor]:
        """The state to start from."""
        return first

    def end(self, last: list[torch.Tensor]) -> None:
        pass


class Recorder:
    """`names` has the module's tensors by id. They become constants if it `exports`, and else inputs."""

    def __init__(self, names: Mapping[int, str], *, exports: bool) -> None:
        self.exports = exports
        self.states = StateListener()
        self.sketch = Sketch()
        self.memory = FakeMemory(self.sketch)
        self.picks = Picks(self.memory)
        self.shapes = ShapeEnv(duck_shape=False)
        #: The real tensors that the code used, by id, each with its fake twin.
        self.held: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: Python functions that stand in for torch's.
        self.overrides: dict[Any, Callable[..., Any]] = dict(REWRITES)
        self._names = names
        self._fake = FakeTensorMode(shape_env=self.shapes)
        self._entry: FrameType | None = None
        self._line: Line | None = None
        self._function = ""
        self._nesting = 0
        #: How many transforms of `torch.func` lie around the trace.
        self._level = maybe_current_level()

    def run(self, code: Callable[[], T]) -> T:
        outer, self._entry = active.recorder, sys._getframe()
        with (
            _python_dispatch._disable_current_modes(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            enable_python_dispatcher(),  # without it, some ops cannot take symbolic sizes
            self._fake,
            _Ops(self),
            _Functions(self),
        ):
            active.recorder = self
            try:
                return code()
            finally:
                active.recorder, self._entry = outer, None

    def symbol(self, size: int, *, may_be_one: bool = False) -> torch.SymInt:
        """A new free size, which is `size` in this trace."""
        source = ConstantSource(f"size{len(self.shapes.var_to_range)}")
        symbol = self.shapes.create_symbol(
            size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=may_be_one
        )
        return self.shapes.create_symintnode(symbol, hint=size)

    def blank(self, shape: Sequence[Size], dtype: torch.dtype) -> torch.Tensor:
        """A fake tensor that holds no term yet."""
        with unrecorded_calls(), torch._C._DisableFuncTorch(), self._fake:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def tensor(self, term: Term, shape: Sequence[Size], dtype: torch.dtype) -> torch.Tensor:
        tensor = self.blank(shape, dtype)
        self.memory.bind(tensor, term)
        return tensor

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> torch.Tensor:
        tensor = self.blank(shape, dtype)
        self.memory.bind(tensor, self.sketch.input(name, tensor))
        return tensor

    def placeholder(self, shape: Sequence[Size], dtype: torch.dtype) -> torch.Tensor:
        """A fake tensor for ops that are only tried, and on which no output depends."""
        return self.tensor(Term(self.sketch, Value(), dtype_of(dtype), 0), shape, dtype)

    def term(self, tensor: torch.Tensor) -> Term:
        if tensor in self.picks:
            raise UnsupportedError(f"cannot trace a result: {MASKED}")
        return self.memory.read(self.twin(tensor))

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The fake tensor that stands for a real one."""
        if getattr(tensor, "fake_mode", None) is self._fake:
            return tensor
        if id(tensor) not in self.held:
            name = self._names.get(id(tensor), f"tensor_{len(self.held)}")
            with unrecorded_calls():
                if tensor.layout is not torch.strided:
                    raise UnsupportedError(f"the tensor {name!r} is sparse, which is not supported")
                fake = self.blank(list(map(int, tensor.shape)), tensor.dtype)
                array = array_of(tensor) if self.exports else None
            term = (
                self.sketch.input(f"self.{name}", fake)
                if array is None
                else self.sketch.constant(array, name)
            )
            kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
            self.memory.bind(fake, term, f"the {kind} {name!r}")
            self.held[id(tensor)] = tensor, fake
        return self.held[id(tensor)][1]

    def recur(
        self,
        first: list[torch.Tensor],
        steps: Size,
        looks_ahead: bool,
        run: Callable[[list[torch.Tensor]], T],
    ) -> T:
        """Records run(state) -> (y, state), which is a recurrence."""
        states, self.states = self.states, StateListener()
        try:
            result: Any = run(states.begin(first, steps, looks_ahead))
        finally:
            self.states = states
        states.end(tensors_in(result[1]))
        return cast(T, result)

    @contextmanager
    def at(self, line: Line) -> Iterator[None]:
        """Takes the ops that come meanwhile to have been called by `line`."""
        self._line = line
        try:
            yield
        finally:
            self._line = None

    @contextmanager
    def labelled(self, op: str) -> Iterator[None]:
        """Names the nodes that are made meanwhile, and any refusal, by `op` and the line that called it."""
        line, short = self._line or calling_line(self._entry), op.removeprefix("aten.")
        self.sketch.label = short + line.suffix, Origin(op)
        try:
            if line.function is not None:
                reason = (
                    "its own backward cannot be traced; write it as y + (x - x.detach()) * slope.detach()"
                )
                raise UnsupportedError(f"it is in {line.function}, and {reason}")
            yield
        except UnsupportedError as error:
            called = self._function.strip("_")
            what = op if called in ("", short.strip("_")) else f"{called} ({op})"
            raise UnsupportedError(f"cannot trace {what} at {line}: {error}") from None

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name in _REFUSED or (function in SIZE_QUESTIONS and args[0] in self.picks):
            with self.labelled(name):
                raise UnsupportedError(_REFUSED.get(name, MASKED))
        if maybe_current_level() != self._level:
            with self.labelled("a transform of torch.func"):
                raise UnsupportedError("write the batched op or the derivative out")
        if function == torch.Tensor.data.__set__:
            with self.labelled("the assignment to .data"):
                raise UnsupportedError("for y's value with x's gradient, write x + (y - x).detach()")
        if function is torch.Tensor.detach_:  # It dispatches no op.
            tensor = self.twin(args[0])
            self.memory.bind_view(tensor, tensor, DETACHED)
            return tensor
        if function == torch.Tensor.requires_grad.__get__:  # The trace serves training too.
            return args[0].is_floating_point() or args[0].is_complex()
        # A `torch.Size` must not become a tuple, which `Tensor.new` would take for data.
        args, kwargs = tree_map_only((torch.Tensor, torch.device), self._on_host, (args, kwargs), _is_size)
        outer, self._function = self._function, name
        try:
            return self.overrides.get(function, function)(*args, **kwargs)
        finally:
            self._function = outer

    def _on_host(self, given: torch.Tensor | torch.device) -> torch.Tensor | torch.device:
        return self.twin(given) if isinstance(given, torch.Tensor) else torch.device("cpu")

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace in ("prim", "profiler"):  # a question, such as a tensor's device, or a label
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            return self._literal(args[0])
        args, kwargs = tree_map_only(torch.Tensor, self.twin, (args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        with ExitStack() as stack:
            if not self._nesting:
                stack.enter_context(self.labelled(str(op.overloadpacket)))
            self._nesting += 1
            stack.callback(setattr, self, "_nesting", self._nesting - 1)
            if self._nesting > 1:
                return self._record(op, args, kwargs)
            return self.picks.record(op, args, kwargs, self._record)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = str(op.overloadpacket)
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise UnsupportedError(_OWN_GENERATOR)
        if torch.Tag.data_dependent_output in op.tags:
            raise UnsupportedError(_NEEDS_VALUE)
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        if op._schema.is_mutable and str(op) not in RULES:
            return self._in_place(op, args, kwargs)
        if name in VIEWS and op._overloadname != "dtype":
            return self._view(op, args, kwargs)
        rules = COMPLEX_RULES if meets_complex(args, kwargs) else RULES
        if rule := rules.get(str(op)) or rules.get(name):
            result = self._by_rule(rule, op, args, kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.dynamic_output_shape in op.tags:
            raise UnsupportedError("the size of its result depends on the data")
        with _Ops(self):
            result = decomposition_table[op](*args, **kwargs) if op in decomposition_table else NotImplemented
            result = op.decompose(*args, **kwargs) if result is NotImplemented else result
        if result is NotImplemented:
            of_what = " on complex numbers" if rules is COMPLEX_RULES else ""
            raise UnsupportedError(f"recurro has no rule for {op}{of_what}")
        return result

    def _by_rule(self, rule: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.index.Tensor:
            refuse_masks(args[1])
        result = op(*args, **kwargs)
        tensors = _listed(result)
        args, kwargs = tree_map_only(torch.Tensor, self.memory.read, (args, kwargs))
        terms = rule(OpCall(self.sketch, tensors[0], self.exports), *args, **kwargs)
        if terms is NotImplemented:
            return terms
        for tensor, term in zip(tensors, _listed(terms), strict=False):
            self.memory.bind(tensor, term if torch.is_grad_enabled() else term.detached())
        return result

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = (fake_slice if op is torch.ops.aten.slice.Tensor else op)(*args, **kwargs)
        tensors = _listed(result)
        lenses = lenses_of(str(op.overloadpacket), tensors, *args, **kwargs)
        for tensor, lens in zip(tensors, lenses, strict=True):
            self.memory.bind_view(tensor, args[0], lens if torch.is_grad_enabled() else lens.then(DETACHED))
        return result

    def _view_in_place(self, op: Any, args: Any, kwargs: Any) -> torch.Tensor:
        with _Ops(self):
            view = _pure(op)(torch.ops.aten.alias(args[0]), *args[1:], **kwargs)
        self.memory.bind_view(args[0], view, VIEWS["aten.alias"]([view], view)[0])
        return op(*args, **kwargs)

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Any:
        outs = [x.name for x in op._schema.arguments if x.is_out]
        targets = [kwargs[name] for name in outs] or [args[0]]
        with _Ops(self):
            results = _pure(op)(*args, **{key: x for key, x in kwargs.items() if key not in outs})
            results = [x.to(target.dtype) for x, target in zip(_listed(results), targets, strict=True)]
        for target, result in zip(targets, results, strict=True):
            if target.shape != result.shape:
                raise UnsupportedError(f"it writes shape {list(result.shape)} to shape {list(target.shape)}")
            new = self.memory.read(result)
            self.memory.write(
                target, new if torch.is_grad_enabled() else unrecorded(self.memory.read(target), new)
            )
        return tuple(targets) if targets[1:] else targets[0]

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor` has just made."""
        if getattr(tensor, "fake_mode", None) is self._fake:
            return tensor
        with unrecorded_calls():
            return self.tensor(self.sketch.constant(array_of(tensor)), tensor.shape, tensor.dtype)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """One whose `__torch_dispatch__` torch does not wrap in `torch.compiler.disable`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Ops(DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder._dispatch(op, args, dict(kwargs or {}))


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            return self._recorder._call(function, args, kwargs or {})


@contextmanager
def unwatched() -> Iterator[None]:
    """Hides the Python that runs meanwhile from the trace function, which is watching a cell."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)


@contextmanager
def unrecorded_calls() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


def _is_size(value: Any) -> bool:
    return type(value) is torch.Size


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _pure(op: Any) -> Any:
    """The op that returns what `op` writes."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    name = {"_index_put_impl": "index_put"}.get(name, name)
    name = "normal_functional" if op is torch.ops.aten.normal_.default else name
    takes_out = any(x.is_out for x in op._schema.arguments)
    if (
        op.namespace != "aten"
        or not hasattr(torch.ops.aten, name)
        or not (takes_out or name != op.overloadpacket.__name__)
    ):
        raise UnsupportedError("it writes to its operands")
    return getattr(torch.ops.aten, name)
