"""Runs a cell's Python for one step on tensors without data, and finds the script of what it asks of torch.

However the cell comes by a value, the value can reach the result only as an argument of one of these calls,
or by deciding which are made. While the calls are those of a known script, the shapes of their results come
from that, and torch does nothing.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch._C._functorch import maybe_current_level
from torch._functorch.autograd_function import custom_function_call
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from recurro.errors import UnsupportedError
from recurro.frontends.torch.applying import FunctionModes, applied, intercepted
from recurro.frontends.torch.effects.patches import callees_of, require_unpatched
from recurro.frontends.torch.effects.routes import Interrupted, Watch
from recurro.frontends.torch.free_numbers import filled, fits, numbers_at, vector_of
from recurro.frontends.torch.functions import end_backward
from recurro.frontends.torch.internals import is_in_forward_mode
from recurro.frontends.torch.lines import Line, calling_line, in_autograd_function
from recurro.frontends.torch.nests import Nest, count, flatten, matches, rebuild, tensors_in
from recurro.frontends.torch.picks import SIZE_QUESTIONS
from recurro.frontends.torch.recorder import (
    NO_AUTOGRAD,
    DispatchMode,
    Recorder,
    active,
    unrecorded_calls,
    unwatched,
)
from recurro.frontends.torch.rules.indexing import MASKED
from recurro.frontends.torch.scans import call_cell, checked_results
from recurro.frontends.torch.script import (
    DRAW,
    HELD,
    NEW,
    PICKED,
    RESHAPED,
    Code,
    Key,
    Kind,
    Script,
    TorchCall,
    autocast_of,
    autocast_to,
    called,
    decoded,
    encoded,
    operand_finder,
    perform,
)
from recurro.frontends.torch.sketch import array_of, hint_of

_PROPERTIES = """shape ndim dtype device layout is_cuda is_cpu is_meta is_xpu is_mps is_sparse is_nested
    is_quantized is_mkldnn itemsize"""
_METHODS = "size dim ndimension numel nelement __len__ is_floating_point is_complex element_size get_device"
_METHODS += " is_signed is_same_size __hash__"
#: A stand-in answers these itself, and the others here concern no tensor's value.
_UNRECORDED = frozenset(
    [
        *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(getattr(torch.Tensor, name) for name in _METHODS.split()),
        *(torch.is_floating_point, torch.is_complex, torch.numel, torch.device, torch.result_type),
    ]
)
_OF_AUTOGRAD = {getattr(torch.Tensor, name).__get__: name for name in ("requires_grad", "grad_fn", "is_leaf")}
_MEMORY_PROPERTIES = "grad _version _base"
_MEMORY_METHODS = """is_contiguous stride storage_offset dim_order is_inference is_pinned is_shared is_set_to
    __deepcopy__ __reduce_ex__"""
#: These ask for what differs from one step to another, and what the kernels do not have.
_OF_MEMORY = frozenset(
    [
        *(getattr(torch.Tensor, name).__get__ for name in _MEMORY_PROPERTIES.split()),
        *(getattr(torch.Tensor, name) for name in _MEMORY_METHODS.split()),
    ]
)
#: These hook into the backward pass only to tell modules apart, as for `FlopCounterMode`. Ours is one op.
_TRACKERS = ("torch/utils/module_tracker.py", "torch/distributed/_tools/mod_tracker.py")
#: These give their operand itself if it has the dtype, but a state's dtype may be another in the next step.
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")


class CellCall(NamedTuple):
    """A call of a cell. `nest` holds (x_t, state, static), and the rest describes their tensors."""

    cell: Callable[..., Any]
    nest: Nest
    kinds: tuple[Kind, ...]
    requires_grad: tuple[bool, ...]
    device: torch.device
    #: The positions of those that are an `nn.Parameter`.
    parameters: frozenset[int]


class _Dataless(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only a class with this method makes tensors without data."""


def _stand_in(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor with no data. Its class is the plain one, since a cell may ask for `type(h)`."""
    tensor = torch.Tensor._make_wrapper_subclass(_Dataless, shape, dtype=dtype, device=device)
    tensor.__class__ = torch.Tensor
    return tensor


class Rehearsal(TorchFunctionMode):
    """One run of one step.

    A call that no `known` script has goes to a recorder, which `recorder` makes. Without that, it interrupts.
    So it does if the cell does what no script can say, such as a write to the tensors that it is given.
    """

    def __init__(
        self,
        step: CellCall,
        known: Sequence[Script],
        recorder: Callable[[], Recorder] | None,
    ) -> None:
        #: The real tensors that the cell used, in the order in which it first did.
        self.held: list[torch.Tensor] = []
        #: By their numbers, the stand-ins that outlive the step, since the cell has put them somewhere.
        self.kept: dict[int, weakref.ref[torch.Tensor]] = {}
        #: The step that comes next. It tells truly which tensors require gradients only if the cell asks.
        self.following = step
        #: Whether the cell has put the next state into the list or the dict that it was given.
        self.updates_state = False
        #: Whether it has asked about any tensor's memory or its place in autograd.
        self.is_curious = False
        self.script = Script((), None)
        #: The codes of the numbers that the step had in the script's free places.
        self.numbers: tuple[Code, ...] = ()
        #: By their numbers, calls as they were made, where the known ones may have free places.
        self._made: dict[int, Key] = {}
        self.step, self._device, self._device_type, self._asks = step, step.device, step.device.type, False
        #: Stand-ins are slow to make, so those of the last run serve while the calls are the same.
        self._use = step.device, step.nest[2][1], step.parameters, torch.is_inference_mode_enabled()
        self._spares = known[0].spares.pop(self._use, None) if known else None
        self._values = (
            self._spares[: len(step.kinds)]
            if self._spares
            else [_stand_in(shape, dtype, step.device) for shape, dtype in step.kinds]
        )
        for n in step.parameters:
            self._values[n].__class__ = torch.nn.Parameter
        self._numbers = {id(x): n for n, x in enumerate(self._values)}
        self._known, self._count = known, 0
        self._calls: Sequence[TorchCall] = known[0].calls if known else ()
        self._make_recorder = recorder
        self._recording: _Recording | None = None
        self._has_gradients, self._stops = torch.is_grad_enabled(), False
        self._starts_with_gradients = self._has_gradients
        #: Whether the forward pass of a Function is running, which no gradient passes in any mode.
        self._is_stopped = False
        self._is_in_function, self._level = in_autograd_function(), maybe_current_level()
        self._is_busy = False
        #: The ids of the stand-ins for what masks have picked, whose sizes are not the true ones.
        self._picked: set[int] = set()
        #: The interruption and the line of the error that were raised into the cell, which may catch them.
        self._failure: tuple[str, ...] | None = None
        self._error: Line | None = None
        self._entry: FrameType | None = None

    def run(self, route: Watch) -> None:
        """Afterwards `script` and `kept` are set, also if it raises."""
        outer, caches, returned = active.is_rehearsing, torch.is_autocast_cache_enabled(), None
        optimizes = torch._C._get_graph_executor_optimize()
        try:
            active.is_rehearsing, self._entry = True, sys._getframe()
            # Autocast would keep stand-ins, and TorchScript would change its ops after the first runs.
            torch.set_autocast_cache_enabled(False)
            torch._C._set_graph_executor_optimize(False)
            returned = self._returned(route)
        except Interrupted as interruption:  # Its traceback holds stand-ins, which would seem to be kept.
            self._failure = interruption.args
        except Exception:  # TorchScript turns an interruption into an error.
            if self._failure is None:
                raise
        finally:
            active.is_rehearsing, self._entry = outer, None
            torch.set_autocast_cache_enabled(caches)
            torch._C._set_graph_executor_optimize(optimizes)
            self._end(returned, route)
        if self._failure is not None:
            raise Interrupted(*self._failure)
        require_unpatched(self.script.callees)

    def _returned(self, route: Watch) -> Code:
        step = self.step
        x, state, static = given = rebuild(step.nest, iter(self._values))
        # Entering a dispatch mode would set flags of the whole process, which threads could leave set.
        torch._C._push_on_torch_dispatch_stack(_Ops(self))
        try:
            with self, intercepted(_RehearsedPasses(self)), route:
                results = call_cell(step.cell, x, state, static)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
        self._require_no_failure()
        self._require_unchanged(given, results)
        if self._spares and self._count == len(self._calls) and not self._asks:
            # The run that left them has checked these results, and found that the state keeps its dtypes.
            returned = encoded(results, lambda x: self._numbers.get(id(x)))
            if returned == self._known[0].returned:
                return returned
        results = checked_results(rebuild(step.nest, iter(self._values))[1], results)
        returned = encoded(results, self._number)
        kinds, flags, parameters = list(step.kinds), list(step.requires_grad), set(step.parameters)
        for n, tensor in enumerate(tensors_in(results[1]), count(step.nest[2][0])):
            kinds[n] = kinds[n][0], tensor.dtype
            (parameters.add if type(tensor) is torch.nn.Parameter else parameters.discard)(n)
            flags[n] = self._of_autograd("requires_grad", tensor) if self._asks else flags[n]
        self.following = CellCall(
            step.cell, step.nest, tuple(kinds), tuple(flags), step.device, frozenset(parameters)
        )
        return returned

    def _interrupt(self, *reason: str) -> NoReturn:
        self._failure = reason
        raise Interrupted(*reason)

    def _require_no_failure(self) -> None:
        if self._failure is not None:
            self._interrupt(*self._failure)
        if self._error is not None:
            self._interrupt(f"the caught error at {self._error}")

    def _require_unchanged(self, given: Any, results: Any) -> None:
        """The cell gets copies of the caller's lists and dicts, so nobody would see a change."""
        if matches(given, self.step.nest, iter(self._values)):
            return
        x, state, static = given
        nest, first = self.step.nest[2][1], count(self.step.nest[2][0])
        is_returned = type(results) is tuple and len(results) == 2 and results[1] is state
        if is_returned and nest and not any(nest[2]) and flatten(state, []) == nest:
            before = x, rebuild(nest, iter(self._values[first:])), static
            self.updates_state = matches(before, self.step.nest, iter(self._values))
        if not self.updates_state:
            self._interrupt("the write to a list or a dict in x_t, the state or static")

    @property
    def is_settled(self) -> bool:
        """Whether the next step is given tensors just like this one's."""
        return self.following[2:] == self.step[2:]

    @property
    def has_asked_autograd(self) -> bool:
        return self._asks

    @property
    def exact_script(self) -> Script:
        return filled(self.script, self.numbers)

    @functools.cached_property
    def operands(self) -> list[torch.Tensor]:
        """The held tensors, and then one with the numbers, if there are any."""
        return [*self.held, vector_of(self.numbers, self._device)] if self.numbers else self.held

    def adopt(self, script: Script) -> None:
        """Takes a script with further free places for its own."""
        if script is not self.script:
            keys = [call.key for call in self.exact_script.calls]
            self.script, self.numbers = script, numbers_at(script.free, keys)

    def follows(self, other: Rehearsal) -> bool:
        """Whether it has made the same calls, with the same numbers."""
        return self.script is other.script and self.numbers == other.numbers

    def stops_gradients(self) -> bool:
        """Whether the cell itself has turned gradients off."""
        return self._is_stopped or self._stops or (self._has_gradients and not torch.is_grad_enabled())

    @contextlib.contextmanager
    def without_gradients(self, *, stops: bool) -> Iterator[None]:
        """Turns gradients off for the cell's Python, and if it `stops` them, for the script too."""
        outer = self._has_gradients, self._is_stopped, torch.is_grad_enabled()
        self._has_gradients, self._is_stopped = False, self._is_stopped or stops
        _set_gradients(False)
        try:
            yield
        finally:
            self._has_gradients, self._is_stopped, is_enabled = outer
            _set_gradients(is_enabled)

    def kept_tensors(self) -> dict[int, torch.Tensor]:
        """Those of the kept stand-ins that are still somewhere."""
        return {n: tensor for n, ref in self.kept.items() if (tensor := ref()) is not None}

    def varying_kept(self, replaced: Container[int]) -> set[int]:
        """The numbers of the kept tensors that depend on the step's inputs, on a draw, or on held tensors
        whose ids are among the `replaced`. A cached mask or a weight does not, unless a Function gives it a
        gradient."""
        if not self.kept:
            return set()
        inputs, held = [True] * len(self.step.kinds), [id(x) in replaced for x in self.held]
        varies, _ = self.script.numbered(
            inputs, held, lambda form, operands, _: any(operands) or form.function in (end_backward, DRAW)
        )
        return {n for n in self.kept_tensors() if varies[n]}

    def is_stand_in(self, value: Any) -> bool:
        return id(value) in self._numbers and not any(value is x for x in self.held)

    def replaces_what_it_used(self, old: Any, new: Any) -> bool:
        return old is not new and any(old is x for x in self.held)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _UNRECORDED or self._is_busy:
            if self._picked and function in SIZE_QUESTIONS and not self._picked.isdisjoint(map(id, args)):
                self._error = self._line()
                raise UnsupportedError(f"cannot trace the size at {self._error}: {MASKED}")
            return function(*args, **kwargs or {})
        if function in _OF_AUTOGRAD:
            is_tracker = sys._getframe(1).f_code.co_filename.endswith(_TRACKERS)
            return False if is_tracker else self._of_autograd(_OF_AUTOGRAD[function], args[0])
        if function in _OF_MEMORY:
            return self._of_memory(function, args, kwargs or {})
        # This runs for every op of every call, where each Python frame costs a trip to the route.
        numbers, device, codes = self._numbers, self._device_type, []
        for x in args:
            number = numbers.get(id(x))
            if number is None:
                number = self._number(x) if type(x) is torch.nn.Parameter else encoded(x, self._number)
            codes.append(number)
        key = (
            function,
            tuple(codes),
            tuple([(name, encoded(x, self._number)) for name, x in kwargs.items()]) if kwargs else (),
            self._is_stopped or self._stops or (self._has_gradients and not torch.is_grad_enabled()),
            autocast_of(device) if torch._C._is_any_autocast_enabled() else None,
        )
        if self._count < len(self._calls) and key == (call := self._calls[self._count]).key and not key[3]:
            result = call.result
        elif function is torch._C._set_grad_enabled or _is_label(function):
            return self._passed_on(function, args, kwargs or {})
        elif function is custom_function_call:  # Within a transform of torch.func, `apply` ends here.
            with self:
                return applied(_RehearsedPasses(self), args[0], args[1:], kwargs or {})
        else:
            result = self._found(Key(*key)).result
        self._count += 1
        if type(result) is int or result[0] != NEW:
            return decoded(result, self._result)
        values, spares = self._values, self._spares
        tensor = spares[len(values)] if spares else _stand_in(result[1], result[2], self._device)
        numbers[id(tensor)] = len(values)
        values.append(tensor)
        if result[-1] is PICKED:
            self._picked.add(id(tensor))
        return tensor

    def _number(self, tensor: torch.Tensor) -> Code:
        if (number := self._numbers.get(id(tensor))) is not None:
            return number
        self._numbers[id(tensor)] = len(self._values)
        self._values.append(tensor)
        self.held.append(tensor)
        return HELD, tensor.shape, tensor.dtype

    def _result(self, code: Code) -> torch.Tensor:
        if type(code) is int:
            return self._values[code]
        tensor = (
            self._spares[len(self._values)] if self._spares else _stand_in(code[1], code[2], self._device)
        )
        if code[0] == RESHAPED:
            with unrecorded_calls():
                torch.utils.swap_tensors(self._values[code[3]], tensor)
            return self._values[code[3]]
        self._numbers[id(tensor)] = len(self._values)
        self._values.append(tensor)
        return tensor

    @torch.compiler.disable
    def _passed_on(self, function: Any, args: Any, kwargs: Any) -> Any:
        turns_off = function is torch._C._set_grad_enabled and args == (False,)
        if turns_off and is_in_forward_mode() and not self._is_stopped:
            self._interrupt("no_grad in forward mode, where it stops gradients but not tangents")
        # A graph that is captured without gradients may be trained later, so `no_grad` counts even then.
        if not self._has_gradients and turns_off and not torch.is_grad_enabled():
            self._stops = not self._stops
        with unrecorded_calls():
            return function(*args, **kwargs)

    @torch.compiler.disable
    def _of_memory(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A real tensor answers for itself."""
        self.is_curious = True
        with unwatched(), unrecorded_calls():
            if any(map(self.is_stand_in, args)) or function is torch.Tensor.__deepcopy__:
                self._interrupt(f"the look at a tensor's memory at {self._line()}")
            return function(*args, **kwargs)

    def _found(self, key: Key) -> TorchCall:
        """The next call, from a script that has been the same so far, or else from the recorder."""
        done = self._count
        if self._recording is None and (self._is_in_function or not in_autograd_function()):
            if done < len(self._calls) and fits(self._calls[done].key, key):
                self._made[done] = key
                return self._calls[done]
            self._spares = None
            keys = [*(call.key for call in self._calls_made()), key]
            for script in self._known:
                if len(script.calls) > done and all(map(fits, (call.key for call in script.calls), keys)):
                    self._calls, self._made = script.calls, dict(enumerate(keys))
                    return script.calls[done]
        self._require_no_failure()
        if self._make_recorder is None:
            self._interrupt()
        if self._recording is None:
            self._calls, self._made = self._calls_made(), {}
        self._spares = None
        call: TorchCall = self._recorded(key, self._make_recorder)
        self._calls, self._known = [*self._calls[:done], call], ()
        return call

    def _calls_made(self) -> list[TorchCall]:
        """Those so far, with their numbers."""
        calls = self._calls[: self._count]
        return [x._replace(key=self._made[n]) if n in self._made else x for n, x in enumerate(calls)]

    # The cell may be inside a compiled function, and Dynamo skips frames only while our modes are on.
    @torch.compiler.disable
    def _recorded(self, key: Key, recorder: Callable[[], Recorder]) -> TorchCall:
        with unwatched():
            try:
                require_unpatched(callees_of(key.function))
            except Interrupted as interruption:
                self._interrupt(*interruption.args)
            line = self._error = self._line()
            if maybe_current_level() != self._level:
                what, why = "a transform of torch.func", "write the batched op or the derivative out"
                raise UnsupportedError(f"cannot trace {what} at {line}: {why}")
            self._is_busy = True
            try:
                if self._recording is None:
                    self._recording = _Recording(recorder(), self.step.kinds, self.held)
                    self._recording.catch_up(self._calls[: self._count])
                call = self._recording.add(key, line)
                if self._recording.has_written_an_input():
                    self._interrupt(f"the write to x_t, the state or static at {line}")
            finally:
                self._is_busy = False
        self._error = None
        return call

    @torch.compiler.disable
    def _of_autograd(self, name: str, tensor: torch.Tensor) -> Any:
        number, self.is_curious = self._numbers.get(id(tensor)), True
        with unwatched(), unrecorded_calls():
            if number is None or not self.is_stand_in(tensor):
                return getattr(tensor, name)
            self._asks = True
            kinds = tuple((tuple(map(hint_of, shape)), dtype) for shape, dtype in self.step.kinds)
            held = tuple(((tuple(map(hint_of, x.shape)), x.dtype), x.requires_grad) for x in self.held)
            calls = Script(tuple(self._calls_made()), None).sized(None).calls
            inputs = tuple(zip(kinds, self.step.requires_grad, strict=True))
            is_tracked = _tracked(calls, inputs, held, self._starts_with_gradients, self._device)[number]
            if name != "requires_grad" and is_tracked:
                self._error = self._line()
                raise UnsupportedError(f"cannot trace {name} at {self._line()}: {NO_AUTOGRAD}")
        return {"requires_grad": is_tracked, "grad_fn": None, "is_leaf": True}[name]

    def _line(self) -> Line:
        line = calling_line(self._entry)
        return Line(line.path, line.number) if self._is_in_function else line

    def _end(self, returned: Code, route: Watch) -> None:
        calls = self._calls if len(self._calls) == self._count else self._calls[: self._count]
        known = (x for x in self._known if x.returned == returned and x.calls == calls)
        self.script = next(known, None) or Script(tuple(calls), returned)
        self.numbers = numbers_at(self.script.free, self._made)
        held = set(map(id, self.held))
        values = [None if id(x) in held else x for x in self._values]
        self._values, self._numbers, self._recording, self._spares = [], {}, None, None
        route.let_go()
        if _are_unreferenced(values):
            if returned is not None and self.is_settled and not self._asks and not self.script.reshapes:
                self.script.spares[self._use] = values
            return
        weak = [(n, weakref.ref(x)) for n, x in enumerate(values) if x is not None]
        del values
        if any(ref() is not None for _, ref in weak):
            # A dead cycle of the cell's may hold them. It is young, so the program's heap is not walked.
            gc.collect(1)
            route.let_go()
            self.kept = {n: ref for n, ref in weak if ref() is not None}


class _RehearsedPasses(FunctionModes):
    """Python sees both passes run without gradients. A script stops them only in the forward pass."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal

    def wants_backward(self, arguments: Sequence[torch.Tensor]) -> bool:
        # A forward pass that has asked may have saved nothing.
        return not self._rehearsal.stops_gradients() and (
            not self._rehearsal.has_asked_autograd or self._are_tracked(arguments)
        )

    def forward(self) -> contextlib.AbstractContextManager[None]:
        return self._rehearsal.without_gradients(stops=True)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        with self._rehearsal.without_gradients(stops=False), contextlib.ExitStack() as stack:
            if autocast_of(device := self._rehearsal.step.device.type) is not None:
                stack.enter_context(autocast_to(device, None))
            yield

    def lacks_backward(self, name: str, arguments: Sequence[torch.Tensor]) -> None:
        if torch.is_grad_enabled() and self._are_tracked(arguments):
            raise Interrupted(f"the autograd.Function {name}, which has no backward")

    def _are_tracked(self, arguments: Sequence[torch.Tensor]) -> bool:
        return any(x.requires_grad for x in arguments)


class _Ops(DispatchMode):
    """Takes the ops that come from TorchScript or from C++, which call no Python function of torch's."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # a literal, as from NumPy
            with unrecorded_calls():
                op, args = torch.tensor, (array_of(args[0]),)
        return self._rehearsal.__torch_function__(op, types, args, kwargs)


class _Recording:
    """Makes a rehearsal's calls on a recorder's fake tensors, to learn their results or have them refused."""

    def __init__(self, recorder: Recorder, kinds: Sequence[Kind], held: Sequence[torch.Tensor]) -> None:
        self._recorder = recorder
        self._values = [recorder.placeholder(shape, dtype) for shape, dtype in kinds]
        self._inputs = [(x, recorder.memory.stored(x)) for x in self._values]
        self._find = operand_finder(self._values, held)

    def _tensor(self, code: Code) -> torch.Tensor:
        if type(code) is not int:
            self._values[-1] = self._recorder.twin(self._find(code))
        return self._values[code if type(code) is int else -1]

    def has_written_an_input(self) -> bool:
        return any(self._recorder.memory.stored(x) is not before for x, before in self._inputs)

    def catch_up(self, calls: Sequence[TorchCall]) -> None:
        for call in calls:
            self._recorder.run(functools.partial(perform, call, self._values, self._tensor, "cpu"))

    def add(self, key: Key, line: Line) -> TorchCall:
        shapes = {id(x): str(x.shape) for x in self._values}
        draws = self._recorder.sketch.draws
        result = self._recorder.run(lambda: called(key, line, self._tensor, "cpu"))

        def number(tensor: torch.Tensor) -> Code:
            kind = tuple(tensor.shape), tensor.dtype
            is_held = any(fake is tensor for _, fake in self._recorder.held.values())
            is_cast = getattr(key.function, "__name__", "") in _CASTS and not is_held
            for n, x in enumerate(self._values):
                if x is tensor and not is_cast:
                    return n if shapes.get(id(x), str(x.shape)) == str(x.shape) else (RESHAPED, *kind, n)
            self._values.append(tensor)
            return (NEW, *kind, PICKED) if tensor in self._recorder.picks else (NEW, *kind)

        return TorchCall(key, encoded(result, number), line, self._recorder.sketch.draws > draws)


def _set_gradients(is_enabled: bool) -> None:
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(is_enabled)


def _references(values: list[Any]) -> set[int]:
    return {sys.getrefcount(x) for x in values if x is not None}


def _are_unreferenced(values: list[Any]) -> bool:
    """Whether only the list refers to each of them."""
    return _references(values) <= _ALONE


_ALONE = _references([object()])


def _is_label(function: Any) -> bool:
    """Whether it opens or closes a range of the profiler's."""
    name = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")
    return isinstance(name, str) and name.startswith("profiler::")


@functools.lru_cache(256)
def _tracked(
    calls: tuple[TorchCall, ...], inputs: Any, held: Any, has_gradients: bool, device: Any
) -> list[bool]:
    """Asks autograd which tensors require gradients after the calls. Each input has a kind, and its own."""
    with torch._C._DisableFuncTorch(), FakeTensorMode(), torch.inference_mode(False):
        values, others = (
            [
                torch.empty(shape, dtype=dtype, device=device, requires_grad=flag).clone()
                for (shape, dtype), flag in side
            ]
            for side in (inputs, held)
        )
        with torch.set_grad_enabled(has_gradients):
            Script(calls, None).run(values, others, device.type)
        return [x.requires_grad for x in values]
