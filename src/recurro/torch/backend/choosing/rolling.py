"""Chooses the repeats of a flow that become loops, and says why other steps do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import torch

from recurro.frontends.torch.lines import Line
from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.repeat import Repeat
from recurro.passes.reroll.search import find_repeats
from recurro.torch.backend.choosing.costs import slowness
from recurro.torch.backend.choosing.pruning import prune
from recurro.torch.backend.reading.flow import CallFlow, Opaque, call_of, is_ordinary
from recurro.torch.backend.reading.layouts import place_of
from recurro.torch.backend.reading.writes import MAKES_LEAF, InPlaceWrites

#: A loop has at least so many steps. One without weights pays only in place of at least so many calls.
_LEAST_STEPS, _LEAST_CALLS = 3, 16
#: A line that is left to run so often is reported.
_OFTEN = 4
_CHECKING = """_assert _assert_async _assert_scalar _check _check_is_size sym_constrain_range_for_size
    _log_api_usage_once"""
_CHECKS = frozenset(_CHECKING.split())


class Rolling:
    def __init__(self, flow: CallFlow, writes: InPlaceWrites) -> None:
        self._flow, self._writes = flow, writes
        self._labels = {node: self._label(node) for node in flow.nodes if self._computes(node)}
        last = {label: node for node, label in self._labels.items()}
        #: Why nodes with these labels stay out of loops.
        self._obstacles = {label: self._obstacle(node) for label, node in last.items()}
        self._positions = {node: n for n, node in enumerate(flow.nodes)}
        #: All the gradient of what these make must pass through torch.
        self._hooked = {x.operands[0].producer for x in flow.nodes if call_of(x).hooks}

    def order(self) -> list[Node | Repeat]:
        """The flow's nodes, with repeats in place of some."""
        while True:
            order = [item for nodes in self._stretches() for item in self._rolled(nodes)]
            is_pruned = prune(self._flow, self._writes, order)
            if not is_pruned and not any([self._refuses_a_write(x) for x in order if isinstance(x, Repeat)]):  # noqa: C419
                return order

    def exclude(self, nodes: Sequence[Node], reason: str) -> None:
        """Keeps these and all like them out of the loops."""
        self._obstacles.update((self._labels[x], reason) for x in nodes)

    def left(self, order: Sequence[Node | Repeat]) -> tuple[Line, str] | None:
        """A line that torch still runs in each step of some loop, and the reason."""
        nodes = [x for x in order if isinstance(x, Node) and call_of(x).kind.startswith("call")]
        if len(hooked := [x for x in nodes if x in self._hooked]) >= _LEAST_STEPS:
            return call_of(hooked[0]).line, "a hook or retain_grad asks for the gradient of each step"
        counts = Counter(map(self._labels.get, nodes))
        for node in nodes:
            label = self._labels.get(node)
            if counts[label] >= _LEAST_STEPS and (reason := self._obstacles.get(label)):
                return call_of(node).line, reason
        work = [x for x in nodes if not (x.outputs and place_of(self._flow, x.outputs[0]))]
        places = {x: ((call := call_of(x)).stack, call.module, call.target) for x in work}
        runs = Counter(places.values())
        often = [x for x in work if runs[places[x]] >= _OFTEN and x not in self._writes.targets]
        if len(often) < _LEAST_CALLS:
            return None
        if barrier := next(filter(self._is_barrier, often), None):
            return call_of(barrier).line, f"{call_of(barrier).name} has an effect that recurro does not know"
        return call_of(
            often[0]
        ).line, "the steps differ from each other, or pass on no state but through memory"

    def _stretches(self) -> Iterator[list[Node]]:
        """Nothing moves past a call that is made for its effect alone."""
        start, nodes = 0, self._flow.nodes
        for end, node in enumerate(nodes, 1):
            if end == len(nodes) or self._is_barrier(node):
                yield nodes[start:end]
                start = end

    def _rolled(self, nodes: list[Node]) -> Iterator[Node | Repeat]:
        if len(nodes) < _LEAST_STEPS:
            yield from nodes
            return
        made, end = {x for node in nodes for x in node.outputs}, self._positions[nodes[-1]]
        later = [x for node in self._flow.nodes if self._positions[node] > end for x in node.operands]
        written = [x.versions[-1] for x in self._writes.simple if x.is_given]
        inputs = dict.fromkeys(x for node in nodes for x in node.operands if x not in made)
        graph = IRGraph(tuple(inputs), tuple(nodes), (*later, *written))
        for item in find_repeats(graph, self._label_in_loops, _LEAST_STEPS):
            if isinstance(item, Node) or self._pays(item):
                yield item
            else:
                yield from sorted((x for step in item.steps for x in step), key=self._positions.__getitem__)

    def _pays(self, repeat: Repeat) -> bool:
        has_weights = any(map(self._is_weight, repeat.shared))
        return has_weights or len(repeat.steps) * len(repeat.body.nodes) >= _LEAST_CALLS

    def _label_in_loops(self, node: Node) -> Hashable | None:
        label = self._labels.get(node)
        return None if self._obstacles.get(label) or node in self._hooked else label

    def _computes(self, node: Node) -> bool:
        return call_of(node).kind.startswith("call") and any(map(self._flow.is_tensor, node.outputs))

    def _is_barrier(self, node: Node) -> bool:
        call = call_of(node)
        gives_nothing = (
            bool(node.outputs) and self._flow.examples[node.outputs[0]] is None and not call.gives_tuple
        )
        return call.kind.startswith("call") and gives_nothing and call.name.partition(".")[0] not in _CHECKS

    def _label(self, node: Node) -> Hashable:
        call, flow = call_of(node), self._flow
        # A step has the same weights as the one before it. What has others is another layer.
        operands = [x if self._is_weight(x) else flow.type_of(x) for x in node.operands]
        memories = map(self._writes.memories.get, (*node.operands, *node.outputs))
        is_redefined = any(x and x.is_redefined for x in memories)
        form = call.target, repr((call.args, call.kwargs)), call.mode, call.stack, is_redefined
        return *form, *operands, *map(flow.type_of, node.outputs)

    def _is_weight(self, value: Value) -> bool:
        return isinstance(self._flow.examples[value], torch.nn.Parameter)

    def _obstacle(self, node: Node) -> str | None:
        call, values = call_of(node), (*node.operands, *node.outputs)
        examples = [self._flow.examples[x] for x in values]
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        if any(x is Opaque or isinstance(x, torch.SymBool) for x in examples) or any(
            self._flow.examples[x] is None for x in node.operands
        ):
            return f"{call.name} takes or gives what is neither a tensor nor a number"
        if call.name == MAKES_LEAF or any(
            x and x.is_redefined for x in map(self._writes.memories.get, values)
        ):
            return f"{call.name} uses a tensor whose shape or place in autograd is changed in place"
        if not all(map(is_ordinary, tensors)):
            return (
                f"{call.name} uses a tensor that is sparse, of a subclass, transformed, or sized by the data"
            )
        devices = {x.device for x in tensors} - {torch.device("cpu")}
        if len(devices) > 1 or any(x.type != "cuda" for x in devices):
            names = " and ".join(sorted(map(str, devices)))
            return f"{call.name} runs on {names}, and not on the CPU or one GPU"
        return slowness(self._flow, node)

    def _refuses_a_write(self, repeat: Repeat) -> bool:
        """A loop's values share no memory, so writes that count on that must stay within one step."""
        memories, results, faults = self._writes.memories, set(repeat.outputs), list[Node]()
        for step in repeat.steps if memories else ():
            for node in step:
                touched = [memories[x] for x in self._writes.targets.get(node, ())]
                own = [x for x in node.outputs if x in memories]
                touched += [memories[x] for x in own if memories[x].maker is node or x in results]
                spreads = any(not x.is_simple and not {x.maker, *x.writers} <= set(step) for x in touched)
                # A later write to a copy of the caller's tensor would not reach the caller.
                if spreads or any(
                    x in results and memories[x].is_given and not self._writes.ages[x] for x in own
                ):
                    faults.append(node)
        for node in faults:
            self.exclude(
                [node], f"{call_of(node).name} writes to memory that steps share, or is a view of it"
            )
        return bool(faults)
