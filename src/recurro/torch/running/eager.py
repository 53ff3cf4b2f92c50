"""The way from a layer to its kernels: straight for plain eager calls, and else through the ops.

A trip through torch's dispatcher costs more than a small layer does, and so do the checks of a call's tensors
in Python. So a plain call is remembered, with a guard that recognises the next one like it.
"""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor

from recurro.frontends.torch import internals
from recurro.torch.running import ops
from recurro.torch.running.boundary import KEYS
from recurro.torch.running.programs import LayerProgram, remembered
from recurro.torch.running.tensors import Guard, Tensors, dense, given_among, guard_for, wrt_of

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
#: So many names are remembered, each with so many calls whose tensors differ.
_MAX_NAMES, _MAX_CALLS = 4096, 8


def run(key: str, inputs: list[torch.Tensor], name: Hashable = None) -> Tensors:
    """The outputs of a program. Other tensors may follow them. A `name` is one for `run_again`."""
    results: Tensors = (
        ops.FORWARD(key, inputs, wrt_of(inputs))
        if torch.compiler.is_compiling()
        else _eager(key, inputs, name)
    )
    return results


def run_again(name: Hashable, inputs: list[torch.Tensor], draws: bool = False) -> Tensors | None:
    """As `run`, if a plain call of this name had inputs like these. If not, it does nothing and gives None.

    The name and the inputs' types must together decide the program. If that `draws`, the last input is an
    empty key. It is filled only for a call that runs, so that each takes the same from torch's generator.
    """
    # Where Dynamo has left a frame to Python, it would still compile those that the frame calls.
    if torch.compiler.is_compiling() or get_eval_frame_callback() is not None or _is_watched():
        return None
    for guard, call in remembered.get(_in_full(name, inputs), ()):
        if guard(*inputs):
            step = call.program.latest = call.step
            if draws:
                inputs[-1].random_(KEYS)
            results: Tensors = _apply(call, *inputs) if step.wrt else step.run_forward(inputs, False)
            return results
    return None


@torch.compiler.disable
def _eager(key: str, inputs: list[torch.Tensor], name: Hashable) -> Any:
    if name is None and (results := run_again(key, inputs)) is not None:
        return results
    if inputs[0].is_meta or not are_plain(inputs):
        return ops.tracked_forward(key, inputs, wrt_of(inputs))
    call = _Call(ops.program_of(key), inputs)
    if (guard := guard_for(inputs)) is not None:
        if len(remembered) >= _MAX_NAMES:
            remembered.clear()
        full = _in_full(name or key, inputs)
        remembered[full] = [(guard, call), *remembered.get(full, ())][:_MAX_CALLS]
        call.is_dense = True
    return _apply(call, *inputs) if call.step.wrt else call.step.forward(inputs)


def _in_full(name: Hashable, inputs: Tensors) -> Hashable:
    """A name, with what else shapes a call that a guard does not see. The first shape speeds the search."""
    hooks = torch.is_grad_enabled() and (True, internals.has_saved_tensor_hooks())
    return name, len(inputs), inputs[0].shape, hooks, torch.get_num_threads()


class _Call:
    """A plain call's step, and which of its inputs and results it keeps for the backward pass."""

    def __init__(self, program: LayerProgram, inputs: Tensors) -> None:
        self.program, self.step = program, program.step(inputs, tuple(wrt_of(inputs)))
        self.is_dense = False
        step, first = self.step, len(inputs)
        # A checkpoint may run one of its two passes through the ops, so its hooks must see what those save.
        self.packed = not internals.has_saved_tensor_hooks()
        # The caller may write to an output that is not kept, as to a last state between two chunks.
        unread = step.unread_outputs if self.packed else step.unread
        # So may an optimiser to a bias, which torch's own layers do not save either.
        self.idle = [n for n in step.unread_inputs if self.packed and type(inputs[n]) is torch.nn.Parameter]
        self._count = first + step.result_count(self.packed)
        self.saved = [n for n in range(first) if n not in self.idle]
        self.saved += [n for n in range(first, self._count) if n - first not in unread]
        places = {n: place for place, n in enumerate(self.saved)}
        self._spread = operator.itemgetter(*[places.get(n, 0) for n in range(self._count)])
        #: By the outputs that had seeds: a guard for the saved tensors and those seeds, and for each input
        #: the place of its gradient among the step's.
        self._checked: dict[tuple[int, ...], tuple[Guard | None, list[int | None]]] = {}

    def backward(self, saved: Tensors, idle: Tensors, seeds: Tensors) -> list[torch.Tensor | None]:
        """The gradient of each input."""
        seeded = given_among(seeds)
        guard, places = self._checked.get(seeded) or (None, self._places(seeds))
        found: Tensors | None = None
        if guard is not None and not torch.is_grad_enabled() and not _is_watched():
            given = [seeds[n].contiguous() for n in seeded]
            if guard(*saved, *given):
                found = self.step.run_backward((*self._spread(saved), *given), seeded, self.packed)
        if found is None:
            found = self._checked_backward(saved, idle, seeds, places)
        return [None if place is None else found[place] for place in places]

    def _checked_backward(
        self, saved: Tensors, idle: Tensors, seeds: Tensors, places: list[int | None]
    ) -> Tensors:
        step, kept = self.step, dict(zip((*self.saved, *self.idle), (*saved, *idle), strict=True))
        tensors, given = list(map(kept.get, range(self._count))), [x for x in seeds if x is not None]
        inputs, results = tensors[: len(step.types)], tensors[len(step.types) :]
        if (
            torch.is_grad_enabled()
            or not are_plain([*saved, *given])
            or any(map(is_legacy_batchedtensor, given))
        ):
            results = step.unpacked(results) if self.packed else results
            return list(ops.tracked_backward(self.program.key, inputs, step.wrt, results, seeds))
        seeds = [None if x is None else x.contiguous() for x in seeds]
        found = step.backward(inputs, results, seeds, self.packed)
        if saved:
            guard = guard_for([*saved, *[x for x in seeds if x is not None]])
            self._checked[given_among(seeds)] = guard, places
        return found

    def _places(self, seeds: Tensors) -> list[int | None]:
        unreached = self.step.unreached(seeds)
        places = {n: place for place, n in enumerate(self.step.wrt) if n not in unreached}
        return [places.get(n) for n in range(len(self.step.types))]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = call.step.run_forward(inputs if call.is_dense else list(map(dense, inputs)), call.packed)
        context.call, context.idle = call, [inputs[n] for n in call.idle]
        context.set_materialize_grads(False)
        context.save_for_backward(*map((*inputs, *results).__getitem__, call.saved))
        return tuple(results[: call.step.count])

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *context.call.backward(context.saved_tensors, context.idle, seeds)


#: What `Function.apply` adds in Python serves transforms, under which no call is plain.
_apply = super(torch.autograd.Function, _Eager).apply


def hold_their_elements(tensors: Tensors) -> bool:
    """Whether each is dense, and none is of a subclass that computes torch's ops in its own way, as a sharded
    or a quantized tensor does. Such a class knows nothing of our ops. Those that torch traces with do."""
    for x in tensors:
        kind = type(x)
        if x.layout != torch.strided or (kind not in _PLAIN and _has_own_ops(kind)):
            return False
    # `torch.func.functionalize` takes no autograd.Function.
    is_transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    return not (is_transformed and any(map(torch._is_functional_tensor, tensors)))


@torch.compiler.assume_constant_result
def _has_own_ops(kind: Any) -> bool:
    is_traced = issubclass(kind, internals.TRACED)
    return not is_traced and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def are_plain(tensors: Tensors) -> bool:
    """Whether no mode, transform, subclass or profiler wants to hear of the op."""
    if _is_watched() or torch._C._are_functorch_transforms_active():
        return False
    return _PLAIN.issuperset(map(type, tensors)) and not any(map(is_functorch_wrapped_tensor, tensors))


def _is_watched() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or internals.is_in_forward_mode()
    )
