"""Makes the order that in-place writes need a matter of operands.

Most memory that is written is **simple**: all writes go through one tensor, and no view outlives a write.
There a write gives a new value, which its later users read, so that a loop can carry it. All who touch any
other written memory are ordered by tokens.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import functional

from recurro.ir.graph import Node, Value
from recurro.torch.backend.reading.flow import Call, CallFlow, OperandAt, Token, call_of, node_for, shape_of
from recurro.torch.backend.reading.functions import GraphFunction
from recurro.torch.backend.reading.layouts import Indexing, place_of

_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift imatmul"
_OPERATORS = frozenset(getattr(operator, name) for name in _IN_PLACE.split())
_METHODS = frozenset(f"__{name}__" for name in _IN_PLACE.split())
#: These change what a tensor is, and not what it holds. Dynamo's earlier examples then show the later tensor.
_REDEFINING = (
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_ set_ detach_"
)
#: It makes a leaf for autograd, which a loop cannot do.
MAKES_LEAF = "requires_grad_"
#: Where these take the flag by which they update their running statistics, which are arguments 1 and 2.
_NORMS = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}


def set_item(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor


@dataclass(eq=False)
class Memory:
    """One storage."""

    #: The node that makes it.
    maker: Node
    writers: list[Node] = field(default_factory=list)
    is_simple: bool = True
    is_redefined: bool = False
    #: The tensor through which the first write goes, and after each write the value that stands for it.
    versions: list[Value] = field(default_factory=list)

    @property
    def is_given(self) -> bool:
        return call_of(self.maker).kind in ("placeholder", "get_attr")


class InPlaceWrites:
    """Making one rewrites the flow's nodes."""

    def __init__(self, flow: CallFlow) -> None:
        self._flow = flow
        #: The memory of each value that anything writes to.
        self.memories: dict[Value, Memory] = {}
        #: How many writes its memory had seen when a value was made.
        self.ages: dict[Value, int] = {}
        #: What each node writes to.
        self.targets: dict[Node, list[Value]] = {}
        if any(_written(call_of(x)) for x in flow.nodes):
            self._find_memories()
            self._judge()
            self._rewrite()

    @property
    def simple(self) -> list[Memory]:
        return [x for x in dict.fromkeys(self.memories.values()) if x.is_simple]

    def simple_target(self, node: Node) -> Value | None:
        """The value that a write to simple memory replaces by its own result."""
        targets = self.targets.get(node)
        return targets[0] if targets and self.memories[targets[0]].is_simple else None

    def is_overwritten(self, value: Value) -> bool:
        """Whether its memory may be written to after it has been read."""
        memory = self.memories.get(value)
        return memory is not None and (not memory.is_simple or self.ages[value] < len(memory.writers))

    def _find_memories(self) -> None:
        flow, by_address, memories = self._flow, dict[int, Memory](), dict[Value, Memory]()
        for position, node in enumerate(flow.nodes):
            flow.nodes[position] = node = self._as_set_item(node)
            for value in filter(flow.is_tensor, node.outputs):
                address = _address_of(flow.examples[value])
                memories[value] = by_address.setdefault(address, Memory(node))
            call, operands = call_of(node), node.operands
            if targets := [operands[n] for n in _written(call) if flow.is_tensor(operands[n])]:
                self.targets[node] = targets
                for value in targets:
                    memories[value].writers.append(node)
                    memories[value].is_redefined |= call.name in _REDEFINING.split()
        self.memories = {value: memory for value, memory in memories.items() if memory.writers}

    def _as_set_item(self, node: Node) -> Node:
        """One form for `x[i] = y` and `x[i].copy_(y)`, which gives x."""
        call, flow = call_of(node), self._flow
        if call.target is operator.setitem and type(call.args[0]) is OperandAt:
            operands, arguments = node.operands, call.args
        elif (
            call.target == "copy_"
            and len(node.inputs) == len(call.args) == 2
            and node.outputs[0] not in self._used
        ):
            view, value = node.operands
            if (place := place_of(flow, view)) is None or flow.type_of(view) != flow.type_of(value):
                return node
            operands, arguments = (place.whole, value), (OperandAt(0), place.key, OperandAt(1))
        else:
            return node
        call = replace(call, kind="call_function", target=set_item, args=arguments, kwargs={})
        return node_for(call, operands, [flow.value(flow.examples[operands[0]])])

    @functools.cached_property
    def _used(self) -> set[Value]:
        return {x for node in self._flow.nodes for x in node.operands}

    def _judge(self) -> None:
        examples, counts = self._flow.examples, dict[Memory, int]()
        for node in self._flow.nodes:
            for value in node.operands:
                if (memory := self.memories.get(value)) and memory.versions:
                    is_itself = examples[value] is examples[memory.versions[0]]
                    memory.is_simple &= is_itself or self.ages[value] == counts[memory]
            for value in (targets := self.targets.get(node, [])):
                memory = self.memories[value]
                memory.versions = memory.versions or [value]
                gives_it = (
                    len(targets) == len(node.outputs) == 1 and examples[node.outputs[0]] is examples[value]
                )
                memory.is_simple &= gives_it and examples[value] is examples[memory.versions[0]]
                memory.is_simple &= not memory.is_redefined and call_of(node).name != MAKES_LEAF
                counts[memory] = counts.get(memory, 0) + 1
            self.ages |= {x: counts.get(self.memories[x], 0) for x in node.outputs if x in self.memories}

    def _rewrite(self) -> None:
        flow, examples, kept = self._flow, self._flow.examples, list[Node]()
        forwarded: dict[Value, Value] = {}
        #: For other memory, the token of the last write and then those of the reads since.
        tokens: dict[Memory, list[Value]] = {}

        def current(value: Value) -> Value:
            memory = self.memories.get(value)
            if (
                memory
                and memory.is_simple
                and memory.versions[1:]
                and examples[value] is examples[memory.versions[0]]
            ):
                return memory.versions[-1]
            return forwarded.get(value, value)

        for node in flow.nodes:
            slots = _written(call_of(node)) if node in self.targets else ()
            node.inputs = operands = tuple(map(current, node.operands))
            if slots:
                self.targets[node] = [operands[n] for n in slots if flow.is_tensor(operands[n])]
            if (target := self.simple_target(node)) is not None:
                self.memories[target].versions.append(node.outputs[0])
            elif (stored := self._stored(node)) is not None:
                forwarded[node.outputs[0]] = stored
                continue
            touched = (self.memories.get(x) for x in operands)
            if shared := [x for x in dict.fromkeys(touched) if x and not x.is_simple]:
                self._order(node, shared, tokens)
            kept.append(node)
        flow.nodes = kept

    def _order(self, node: Node, memories: Sequence[Memory], tokens: dict[Memory, list[Value]]) -> None:
        written, token = {self.memories[x] for x in self.targets.get(node, ())}, self._flow.value(Token)
        for memory in memories:
            before = tokens.setdefault(memory, [self._flow.value(Token)])
            node.inputs = (*node.inputs, *(before if memory in written else before[:1]))
            before[0 if memory in written else len(before) :] = [token]
        node.outputs = (*node.outputs, token)
        node.__post_init__()

    def _stored(self, node: Node) -> Value | None:
        """For `x[i]`, the tensor that was last assigned to it, as in a loop that reads `out[t - 1]`."""
        view = node.outputs[0] if node.outputs else None
        memory = self.memories.get(view) if view else None
        if not view or not memory or not memory.is_simple or (place := place_of(self._flow, view)) is None:
            return None
        whole = place.whole
        while (writer := whole.producer) in self.targets and (call := call_of(writer)).target is set_item:
            assert writer is not None
            written = Indexing.of(whole, call.args[1], shape_of(self._flow.examples[whole]))
            if written is not None and written.key == place.key and type(call.args[2]) is OperandAt:
                value = writer.operands[1]
                is_alike = (
                    self._flow.type_of(value) == self._flow.type_of(view) and value not in self.memories
                )
                return value if is_alike and call.mode == call_of(node).mode else None
            if written is None or not written.is_apart_from(place):
                return None
            whole = writer.operands[0]
        return None


def _address_of(tensor: torch.Tensor) -> int:
    has_storage = tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return int(tensor.untyped_storage()._cdata) if has_storage else id(tensor)


def _written(call: Call) -> list[int]:
    """The positions of the operands that a call writes to."""
    return [x.position for x in _written_arguments(call) if type(x) is OperandAt]


def _written_arguments(call: Call) -> Sequence[Any]:
    target, name, args, kwargs = call.target, call.name, call.args, call.kwargs
    if call.kind not in ("call_function", "call_method"):
        return ()
    if (out := kwargs.get("out")) is not None:
        return out if isinstance(out, tuple | list) else [out]
    if isinstance(target, GraphFunction):
        return args if target.dirty else ()
    if isinstance(target, torch._ops.OpOverloadPacket):
        overloads = [getattr(target, x) for x in target.overloads()]
        target = next((x for x in overloads if not any(y.is_out for y in x._schema.arguments)), overloads[0])
    if isinstance(target, torch._ops.OpOverload):
        named = dict(zip((x.name for x in target._schema.arguments), args, strict=False)) | kwargs
        given = [
            named.get(x.name) for x in target._schema.arguments if x.alias_info and x.alias_info.is_write
        ]
        return [x for each in given for x in (each if isinstance(each, tuple | list) else [each])]
    if getattr(target, "__module__", "") == "_operator":
        return args[:1] if target in _OPERATORS else ()
    if target is set_item or name in _METHODS or (name.endswith("_") and not name.endswith("__")):
        return (
            args[0] if args and isinstance(args[0], tuple | list) else args[:1] or list(kwargs.values())[:1]
        )
    if inspect.isfunction(target):
        named = _defaults_of(target) | dict(zip(_defaults_of(target), args, strict=False)) | kwargs
        if named.get(_NORMS.get(target, "")):
            return named["running_mean"], named["running_var"]
        if target is functional.embedding and named["max_norm"] is not None:
            return (named["weight"],)
        return list(named.values())[:1] if named.get("inplace") is True else ()
    return ()


@functools.cache
def _defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: x.default for name, x in inspect.signature(function).parameters.items()}
