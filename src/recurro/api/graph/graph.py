"""The class `Graph`, in which a user describes a computation node by node."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from recurro.api.arrays import require_flag
from recurro.api.graph.built import BuiltGraph
from recurro.api.graph.methods import OpMethods
from recurro.api.graph.recording import Operand
from recurro.api.graph.schedules import Schedules, checked_knobs, chosen_schedule, offered_schedules
from recurro.api.graph.tuning import Choice, tuned
from recurro.compiler.devices import check_device
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.variants.strided import GraphVariants
from recurro.engines.schedule import Schedule
from recurro.errors import InputError, ModelError, PlanError, UnsupportedError, taking_memory
from recurro.frontends.graph.checks import MAX_NESTING, check
from recurro.frontends.graph.translate import translate
from recurro.frontends.origin import OnnxOrigin
from recurro.ir.dims import MAX_DIMS
from recurro.ir.source import Source
from recurro.ops.composite import COMPOSITES
from recurro.ops.descriptors import (
    CALL,
    SCAN,
    Description,
    Descriptor,
    DescriptorNode,
    NodeScope,
    TensorLayout,
    dtype_of,
)
from recurro.plan.graph import graph_from_bytes, graph_identity, graph_to_bytes

if TYPE_CHECKING:
    import onnx


class Graph(OpMethods):
    """A computation that is built in Python from tensor descriptors and nodes, with a method for each op.

    The three dtypes are the defaults for floats: those of the inputs and outputs, those of the values between
    nodes, and those that nodes compute in.
    """

    def __init__(
        self,
        name: str = "graph",
        io_dtype: DTypeLike = "float32",
        intermediate_dtype: DTypeLike = "float32",
        compute_dtype: DTypeLike = "float32",
    ) -> None:
        if not isinstance(name, str):
            raise ModelError(f"name: expected a string, got {name!r:.80}")
        io, virtual = dtype_of(io_dtype, "io_dtype"), dtype_of(intermediate_dtype, "intermediate_dtype")
        super().__init__(Description(name, io, virtual, dtype_of(compute_dtype, "compute_dtype")))

    @property
    def name(self) -> str:
        return self._description.name

    @property
    def io_dtype(self) -> np.dtype[Any]:
        return self._description.io_dtype.numpy

    @property
    def intermediate_dtype(self) -> np.dtype[Any]:
        return self._description.intermediate_dtype.numpy

    @property
    def compute_dtype(self) -> np.dtype[Any]:
        return self._description.compute_dtype.numpy

    @property
    def tensors(self) -> list[Descriptor]:
        """Every tensor of the graph: the inputs, the constants, and then the results of the nodes."""
        return self._description.tensors

    @property
    def nodes(self) -> list[DescriptorNode]:
        """The nodes of the graph, each with an `op`, a `name`, `inputs`, `outputs` and `attributes`."""
        return list(self._description.main.nodes)

    @property
    def has_ragged_tensors(self) -> bool:
        return any(x.ragged_offsets is not None for x in self.tensors)

    def tensor(
        self,
        uid: int,
        dims: Sequence[int | str],
        strides: Sequence[int] | None = None,
        *,
        name: str = "",
        dtype: DTypeLike | None = None,
        ragged_offsets: Descriptor | None = None,
    ) -> Descriptor:
        """Adds an input, whose buffer is found by `uid`. Dims may be names; strides count elements."""
        tensor = Descriptor()
        _declare(tensor, uid, name, dims, strides, dtype, ragged_offsets)
        self._description.main.inputs.append(tensor)
        return tensor

    def constant(self, array: ArrayLike, *, name: str = "") -> Descriptor:
        """Adds a copy of `array` as a constant, in its own dtype. Constant weights are packed once."""
        tensor = self._constant(array, "constant")
        tensor.name = name
        return tensor

    def output(
        self,
        tensor: Descriptor,
        uid: int,
        dims: Sequence[int | str] | None = None,
        strides: Sequence[int] | None = None,
        *,
        name: str = "",
        dtype: DTypeLike | None = None,
        ragged_offsets: Descriptor | None = None,
    ) -> Descriptor:
        """Makes a tensor an output, and returns it. If it already has a uid, the output is a copy of it."""
        if not isinstance(tensor, Descriptor):
            raise ModelError(f"the output with uid {uid!r:.80}: expected a tensor, got {tensor!r:.80}")
        if len(self._open) > 1:
            raise ModelError(f"the output with uid {uid!r:.80} is inside a scan's body: return it as y_t")
        if tensor.uid is not None or tensor.value is not None:
            tensor = self.identity(tensor)
        _declare(tensor, uid, name, dims, strides, dtype, ragged_offsets)
        self._description.main.outputs.append(tensor)
        return tensor

    def scan(
        self,
        body: Callable[[Any, Any], tuple[Any, Any]],
        xs: Operand | Sequence[Descriptor],
        init: Operand | Sequence[Descriptor] | None,
        lengths: Operand | None = None,
        reverse: bool = False,
        *,
        name: str | None = None,
    ) -> tuple[Any, Any]:
        """Adds a loop of `body(x_t, carry) -> (y_t, carry)` along the first axis of `xs`.

        It returns the stacked `y_t` and the last carry. `xs`, the carry and `y_t` are each a tensor or a
        tuple of tensors, and the last two may be None. `body` is called once, now. After as many steps as its
        entry in `lengths`, a row keeps its carry and yields zeros.
        """
        name = self._named("scan", name)
        if not callable(body):
            raise ModelError(f"scan node {name!r}: expected a function as its body, got {body!r:.80}")
        if len(self._open) > MAX_NESTING:
            raise ModelError(f"scan node {name!r}: scans nest deeper than the limit of {MAX_NESTING}")
        carries, sequences = _listed(init), _listed(xs)
        if not sequences:
            raise ModelError(f"scan node {name!r}: the input xs is missing")
        operands = self._operands([lengths, *carries, *sequences], name)
        step = NodeScope([Descriptor() for _ in operands[1:]])
        count = len(carries)
        self._open.append(step)
        try:
            returned = body(_shaped(step.inputs[count:], xs), _shaped(step.inputs[:count], init))
        finally:
            self._open.pop()
        if not isinstance(returned, tuple | list) or len(returned) != 2 or len(_listed(returned[1])) != count:
            expected = f"expected its body to return (y_t, carry), with {count} tensors as the carry"
            raise ModelError(f"scan node {name!r}: {expected}, got {returned!r:.200}")
        results = self._operands([*_listed(returned[1]), *_listed(returned[0])], name)
        step.outputs = [x for x in results if x is not None]
        outputs = tuple(Descriptor() for _ in results)
        attributes = COMPOSITES[SCAN].node_attributes(sequences=len(sequences), reverse=reverse)
        self._open[-1].nodes.append(DescriptorNode(SCAN, name, operands, outputs, attributes, body=step))
        return _shaped(outputs[count:], returned[0]), _shaped(outputs[:count], init)

    def call(
        self,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto,
        inputs: Mapping[str, Operand],
        *,
        name: str | None = None,
    ) -> dict[str, Descriptor]:
        """Adds a whole ONNX model, which is compiled with the rest, and returns its outputs by name."""
        from recurro.frontends.onnx import import_model

        name = self._named(CALL, name)
        if not isinstance(inputs, Mapping):
            raise ModelError(f"call node {name!r}: expected a dict of name to tensor, got {inputs!r:.80}")
        source = import_model(model)
        outputs = tuple(Descriptor() for _ in source.outputs)
        operands = self._operands(list(inputs.values()), name)
        self._open[-1].nodes.append(
            DescriptorNode(CALL, name, operands, outputs, model=source, feeds=tuple(inputs))
        )
        return {info.name: tensor for info, tensor in zip(source.outputs, outputs, strict=True)}

    def validate(self) -> None:
        """Checks every node, and infers the dtypes, dims and strides that are unset."""
        translate(self._description, in_place=False)

    def to_bytes(self) -> bytes:
        """Serialises the graph as FlatBuffers, with a format version and a checksum."""
        check(self._description)
        self._infer_if_valid()
        return graph_to_bytes(self._description)

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> Graph:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise PlanError(f"cannot read the graph: expected bytes, got {type(data).__name__}")
        try:
            description = graph_from_bytes(data, OnnxOrigin)
            check(description)
        except (ModelError, PlanError) as error:
            raise PlanError(f"cannot read the graph: {error}") from None
        graph = Graph.__new__(Graph)
        OpMethods.__init__(graph, description)
        graph._infer_if_valid()
        return graph

    def schedules(self, device: str = "cpu") -> Schedules:
        """Lists the schedules that give different code for this graph, with the cost model's choice first."""
        store = CodeStore(Options(device))
        return Schedules(offered_schedules(GraphVariants(translate(self._description, in_place=True), store)))

    @taking_memory
    def build(
        self,
        device: str = "cpu",
        *,
        schedule: Schedule | int | str | None = None,
        knobs: Mapping[str, int] | None = None,
        tune: bool = False,
    ) -> BuiltGraph:
        """Validates the graph, and compiles it for a device.

        `schedule` is one of `schedules()`, or its id or name, and None means the first. `tune` times the
        choices that are left open, and remembers the winner in the disk cache.
        """
        require_flag("tune", tune)
        check_device(device, None)
        translation = translate(self._description, in_place=True)
        identity = self._identity(translation.source)

        def variants_for(choice: Choice | None, identity: str | None = identity) -> GraphVariants:
            settings = choice and (choice[0].name, dict(sorted(choice[1].items())))
            options = Options(device, choice[1].get("threads") if choice else None, schedule=settings)
            return GraphVariants(translation, CodeStore(options, identity))

        variants = variants_for(None)
        offered = offered_schedules(variants, None if tune or schedule is not None else 1)
        chosen = chosen_schedule(offered, schedule)
        choice = chosen, checked_knobs(chosen, {} if knobs is None else knobs)
        if tune:
            engines, candidates = variants.store.engines, offered if schedule is None else [chosen]
            name = graph_identity(self._description), engines.description(engines.default)
            choice = tuned(name, candidates, choice[1], lambda x: BuiltGraph(variants_for(x, None), *x))
        return BuiltGraph(variants_for(choice), *choice)

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"<recurro.Graph {self.name!r} of {len(self.nodes)} nodes>"

    def _as_source(self) -> Source:
        """Translates the graph for `recurro.compile`, which takes arrays by name."""
        translation = translate(self._description, in_place=False)
        if translation.refusal is not None:
            raise UnsupportedError(translation.refusal)
        for side in (translation.source.inputs, translation.source.outputs):
            name, count = Counter(info.name for info in side).most_common(1)[0] if side else ("", 0)
            if count > 1:
                raise ModelError(f"{count} tensors have the name {name!r}, by which a model would take them")
        return translation.source

    def _identity(self, source: Source) -> str | None:
        """Names the graph in the disk cache. One that holds weights or an ONNX model is kept out of it."""
        for node in source.graph.walk():
            arrays = (x for x in node.attributes.values() if isinstance(x, np.ndarray))
            has_weights = any(x.size > (MAX_DIMS if x.dtype == np.int64 else 1) for x in arrays)
            if has_weights or (node.origin and node.origin.serialized):
                return None
        return graph_identity(self._description)

    def _infer_if_valid(self) -> None:
        """Validates without raising, since a graph that cannot run may still be saved and loaded."""
        with suppress(ModelError, UnsupportedError, InputError):
            self.validate()


def _declare(
    tensor: Descriptor, uid: Any, name: str, dims: Any, strides: Any, dtype: Any, offsets: Any
) -> None:
    tensor.uid = int(uid) if isinstance(uid, np.integer) else uid
    tensor.name, tensor.ragged_offsets = name or tensor.name, offsets
    given = (tuple(x) if isinstance(x, list | np.ndarray) else x for x in (dims, strides))
    tensor.declared = TensorLayout(tensor.declared.dtype, *given)
    if dtype is not None:
        tensor.dtype = dtype


def _is_several(given: Any) -> bool:
    return isinstance(given, tuple | list) and not (given and all(isinstance(x, int | float) for x in given))


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if _is_several(given) else [given]


def _shaped(tensors: Sequence[Descriptor], like: Any) -> Any:
    return None if like is None else tuple(tensors) if _is_several(like) else tensors[0]
