"""Takes a `Recurrent` through `torch.compile`, whose own guards cannot see all that a cell reads.

While Dynamo reads the layer's `forward`, the cell is rehearsed and traced. The compiled code gets one more
guard, which rehearses it again before each call. That comes before the compiled function has run at all, so
it serves only a cell that changes nothing, and reads nothing that the function changes before calling it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch.nn.utils import parametrize

from recurro.frontends.torch.effects.monitoring import route_through
from recurro.frontends.torch.effects.routes import Interrupted, Tree, grown
from recurro.frontends.torch.nests import Nest
from recurro.frontends.torch.parametrizations import parametrized, parametrized_weights
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.script import autocast_of, autocast_to
from recurro.frontends.torch.survey import Survey
from recurro.torch.cells.keeping import fill_kept, take_back
from recurro.torch.cells.pending_writes import has_pending_writes
from recurro.torch.repeats import SETTLING_STEPS, KeptTrace

#: In place of a name: the layer is to run outside the graph, or where no break is allowed, as a plain loop.
EAGER, UNROLLED = "", "unrolled"
#: Names of attributes, each of the value before it.
Path: TypeAlias = tuple[str, ...]

#: Compiled code names its programs by their keys alone, so these are kept for good. `torch.compile` guards
#: only the attributes that it reads, and a new one therefore recompiles nothing.
compiled_calls = types.SimpleNamespace()
_numbers = itertools.count()


class _Handover(threading.local):
    name: str


_handover = _Handover()


class CompiledCall:
    """One call of a layer in compiled code.

    For each tensor that the cell holds, `sources` has a path of attributes from the layer, or else a position
    among the loose tensors. Then come its shape and dtype.
    """

    def __init__(self, name: str, layer: Any, entry: KeptTrace, survey: Survey, chosen: Rehearsal) -> None:
        self.name, self.key, self.results = name, entry.program.key, entry.trace.results
        self.boundary = entry.boundary
        self.reverse, self.batch_first, self._program = layer.reverse, layer.batch_first, entry.program
        self._places, self._chosen = entry.trace.places, survey.rehearsals.index(chosen)
        paths, held, loose = _paths(layer), [chosen.operands[n] for n in self._places], itertools.count()
        self.sources = tuple((paths.get(id(x)) or next(loose), tuple(x.shape), x.dtype) for x in held)
        #: The paths of the parameters and buffers that are None.
        self.absent = tuple(
            (*path, name) for path, module in _modules(layer) for name, x in _registered(module) if x is None
        )
        self._weights = [_blank(getattr(*each)) for each in parametrized_weights(layer.cell)]
        self._codes = [route.codes for route in survey.routes]
        self._steps = [
            (x.step._replace(cell=_blank), x.script, *_tree_of(route.marks))
            for x, route in zip(survey.rehearsals, survey.routes, strict=True)
        ]
        self._device = chosen.step.device.type
        self._modes = self._present_modes()
        self._keep_loose(layer, chosen.operands)

    def tensors(self, layer: Any) -> list[torch.Tensor] | None:
        """Dynamo reads this, and so takes each from wherever the compiled function has it by now."""
        found = []
        for source, shape, dtype in self.sources:
            value = layer._traces.loose[self.name][source] if isinstance(source, int) else _at(layer, source)
            if not isinstance(value, torch.Tensor) or value.shape != shape or value.dtype != dtype:
                return None
            found.append(value)
        return found if all(_at(layer, path) is None for path in self.absent) else None

    def holds(self, layer: Any) -> bool:
        """The guard. Dynamo may call it before any other, with whatever is in the layer's place."""
        rehearsals: list[Rehearsal] = []
        try:
            with torch._C._EnableTorchFunction(), self._in_modes():
                for (part, name), blank in zip(parametrized_weights(layer.cell), self._weights, strict=True):
                    parametrize._cache[id(part), name] = blank
                for step, script, tree, end in self._steps:
                    rehearsals.append(Rehearsal(step._replace(cell=layer.cell), [script], None))
                    rehearsals[-1].run(route := route_through(tree))
                    if (
                        rehearsals[-1].updates_state
                        or rehearsals[-1].script is not script
                        or rehearsals[-1].kept
                        or route.place is not end
                    ):
                        return False
                return self._keep_loose(layer, rehearsals[self._chosen].operands)
        except (Exception, Interrupted):  # noqa: BLE001 (the call itself meets the error again)
            return False
        finally:
            fill_kept(rehearsals)

    def _keep_loose(self, layer: Any, held: list[torch.Tensor]) -> bool:
        """Tells whether the other tensors are still at their paths."""
        pairs = [(source, held[n]) for (source, _, _), n in zip(self.sources, self._places, strict=True)]
        layer._traces.loose[self.name] = [x for source, x in pairs if isinstance(source, int)]
        return all(isinstance(source, int) or _at(layer, source) is x for source, x in pairs)

    def _present_modes(self) -> tuple[Any, ...]:
        return torch.is_grad_enabled(), autocast_of(self._device)

    @contextlib.contextmanager
    def _in_modes(self) -> Iterator[None]:
        """The compiled function may have entered these by the time that it calls the layer."""
        with contextlib.ExitStack() as stack:
            if self._weights:
                stack.enter_context(parametrize.cached())
            if self._present_modes() != self._modes:
                stack.enter_context(torch.set_grad_enabled(self._modes[0]))
                stack.enter_context(autocast_to(self._device, self._modes[1]))
            yield


def trace_for_dynamo(context: Any) -> None:
    """Runs once, while `torch.compile` reads `Recurrent.forward`, and looks at that frame's variables."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    may_break = not (translator.one_graph or translator.error_on_graph_break)
    try:
        _handover.name = _compile_call(context, translator.output.side_effects)
    except Interrupted:
        _handover.name = EAGER if may_break else UNROLLED
    except Exception:
        if not may_break:
            raise
        _handover.name = EAGER  # It raises the error as the user's own, and not as one of Dynamo's.


@torch.compiler.assume_constant_result
def traced_for_dynamo() -> str:
    return _handover.name


def _compile_call(context: Any, side_effects: Any) -> str:
    variable = context.get_local("self")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if variable.source is None:  # The compiled function itself has made the layer.
        raise Interrupted
    layer, nest = variable.value, context.get_local("nest").as_python_constant()
    tensors = [proxy.node.meta["example_value"] for proxy in context.get_local("tensors").as_proxy()]
    surveys: list[Survey] = []
    is_outdated = functools.partial(
        has_pending_writes, side_effects, layer.cell, [x for _, x in _modules(layer)]
    )
    try:
        with parametrized(layer.cell):
            call = _surveyed(layer, nest, tensors, surveys)
    except Exception:
        if is_outdated([x for survey in surveys for x in survey.routes], set()):
            raise Interrupted from None
        raise
    # Dynamo compiles with inference mode off, so the code must serve in it too.
    checks = [call.holds] if torch.is_grad_enabled() else [torch.inference_mode()(call.holds), call.holds]
    if not all(holds(layer) for holds in checks):
        raise Interrupted
    followed = {(id(_at(layer, x[:-1])), x[-1]) for x, _, _ in call.sources if not isinstance(x, int)}
    if is_outdated(surveys[-1].routes, followed):
        raise Interrupted
    setattr(compiled_calls, call.name, call)

    def follows_its_script(builder: Any, guard: Any) -> None:
        reason = [f"the cell of {guard.name} makes the calls that were traced"]
        variables = {**_get_closure_vars(), "___holds": call.holds}
        # At the root no cache of Dynamo's skips it, and it runs before the guards on the loose tensors.
        builder.add_python_lambda_leaf_guard_to_root([f"___holds({guard.name})"], reason, variables, False)

    install_guard(variable.source.make_guard(follows_its_script))
    return call.name


def _surveyed(layer: Any, nest: Nest, tensors: list[torch.Tensor], surveys: list[Survey]) -> CompiledCall:
    """A cell's first steps may fill caches, as they would in its loop. Any other effect is taken back."""
    try:
        for _ in range(2):
            surveys.append(survey := Survey(layer._traces.repertoire, careful=True))
            entry, chosen = layer._traces.find(layer, nest, tensors, survey, SETTLING_STEPS)
            if all(survey.purities) and all(route.is_repeatable for route in survey.routes):
                return CompiledCall(f"call_{next(_numbers)}", layer, entry, survey, chosen)
            if not survey.has_filled_a_cache:
                break
            fill_kept(survey.rehearsals)
        raise Interrupted
    except BaseException:
        for survey in reversed(surveys):
            take_back(survey)
        raise


def _tree_of(marks: list[int]) -> tuple[Tree, Tree]:
    """A tree of one route, and the place where that ends."""
    tree: Tree = {}
    return tree, grown(tree, marks)


def _modules(layer: Any) -> list[tuple[Path, torch.nn.Module]]:
    """Those of the layer, and of the module whose method is the cell, with the paths to them."""
    owner = layer.cell.__self__ if isinstance(layer.cell, types.MethodType) else None
    roots = [(("cell", "__self__"), owner)] if isinstance(owner, torch.nn.Module) else []
    return [
        ((*start, *filter(None, prefix.split("."))), module)
        for start, root in [*roots, ((), layer)]
        for prefix, module in root.named_modules()
    ]


def _paths(layer: Any) -> dict[int, Path]:
    """By a tensor's id, the attributes that lead to it through modules."""
    paths = {
        id(x): (*path, name)
        for path, module in _modules(layer)
        for name, x in [*vars(module).items(), *_registered(module)]
    }
    starts = {id(module): path for path, module in _modules(layer)}
    return paths | {
        id(getattr(x, name)): (*starts[id(x)], name) for x, name in parametrized_weights(layer.cell)
    }


def _registered(module: torch.nn.Module) -> list[tuple[str, torch.Tensor | None]]:
    return [*module._parameters.items(), *module._buffers.items()]


def _at(value: Any, path: Path) -> Any:
    for name in path:
        value = getattr(value, name)
    return value


def _blank(like: torch.Tensor) -> torch.Tensor:
    """It stands for a parametrized weight, which only the compiled code should compute."""
    return like.new_zeros(()).expand(like.shape).requires_grad_(like.requires_grad)
