"""Walks a checked description: infers what its tensors leave unset, and writes its source graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from recurro.errors import ModelError, ShapeError
from recurro.frontends.graph import ragged
from recurro.frontends.graph.boundary import Longest, Terminal
from recurro.frontends.graph.calls import call
from recurro.frontends.graph.checks import blaming, check, label, title_of
from recurro.frontends.graph.dtypes import operand_dtypes
from recurro.frontends.graph.lengths import Packed, RaggedFlow
from recurro.frontends.graph.sizes import Sizes, named_dims, trials
from recurro.frontends.graph.typed import TypedGraph, authored
from recurro.ir.dims import Shape
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ir.source import Source, TensorInfo
from recurro.ir.strides import dense_strides, keeps_apart, stride_order
from recurro.ops.composite import COMPOSITES
from recurro.ops.descriptors import CALL, SCAN, Description, Descriptor, DescriptorNode, TensorLayout


@dataclass(frozen=True)
class Translation:
    """A graph's source, with how its inputs and outputs lie in buffers. It cannot run if it has a `refusal`.

    `trial` has sizes for the named dims that suit the graph, and `steps` the most that each input of lengths
    may then hold.
    """

    source: Source
    inputs: tuple[Terminal | Longest, ...]
    outputs: tuple[Terminal, ...]
    trial: Mapping[str, int]
    steps: Mapping[Descriptor, int]
    refusal: str | None


def translate(graph: Description, *, in_place: bool) -> Translation:
    """Checks a description, and writes its source graph.

    If `in_place`, a ragged output is an input too, so that the rest of its buffer keeps its contents.
    """
    check(graph)
    failures = []
    for trial in trials(named_dims(graph)):
        try:
            return _Translator(graph, Sizes(trial)).run(in_place)
        except ShapeError as error:
            sizes = ", ".join(f"{name} = {size}" for name, size in trial.items())
            failures.append(f"{error} (tried with {sizes})" if trial else str(error))
    raise ModelError(failures[0])


class _Translator:
    def __init__(self, graph: Description, sizes: Sizes) -> None:
        self._description, self._sizes = graph, sizes
        self._graph = TypedGraph(sizes.guards)
        self._outputs = set(graph.main.outputs)
        self._values: dict[Descriptor, Value] = {}
        self._orders: dict[Descriptor, tuple[int, ...]] = {}
        self._terminals: dict[Value, Terminal] = {}
        self._axes = ragged.axes_by_use(graph)
        self._flow = RaggedFlow(self._graph, sizes, self._values)

    def run(self, in_place: bool) -> Translation:
        graph, main = self._graph, self._description.main
        rows = self._rows_of_offsets()
        for tensor in main.inputs:
            self._input(tensor, rows)
        for tensor in self._description.constants:
            assert tensor.value is not None
            value = graph.constant(tensor.value)
            self._define(tensor, graph.cast(value, tensor.declared.dtype or graph.type(value).dtype), None)
        for node in main.nodes:
            self._node(node)
        results = [self._output(tensor, in_place) for tensor in main.outputs]
        outputs = tuple(terminal for terminal, _ in results)
        known: dict[Value, Terminal | Longest] = {**self._terminals, **self._flow.longest}
        source = IRGraph(tuple(graph.inputs), tuple(graph.nodes), tuple(value for _, value in results))
        source.number_sources()
        inputs = tuple(known[value] for value in source.inputs)
        infos = (tuple(map(_info, inputs)), tuple(map(_info, outputs)))
        return Translation(
            Source(source, *infos),
            inputs,
            outputs,
            self._sizes.trial,
            self._flow.steps,
            next(iter(self._flow.refusals), None),
        )

    def _rows_of_offsets(self) -> dict[Descriptor, Shape]:
        """The shapes of the offsets whose first dim is a name, by the ragged input that they serve."""
        rows: dict[Descriptor, Shape] = {}
        batch: Shape = ()
        for x in (*self._description.main.inputs, *self._description.main.outputs):
            if (offsets := x.ragged_offsets) is not None:
                assert offsets.dims is not None
                if x not in self._outputs and (dims := x.declared.dims or ()):
                    batch = self._sizes.shape(dims[self._axes.get(x, ragged.BATCH_FIRST)[0] :][:1])
                if isinstance(offsets.dims[0], str):
                    rows.setdefault(offsets, (batch[0] + 1 if batch else 1, *[1] * len(offsets.dims[1:])))
        return rows

    def _input(self, tensor: Descriptor, rows: Mapping[Descriptor, Shape]) -> None:
        graph, dims = self._graph, tensor.declared.dims
        assert dims is not None
        dtype = tensor.declared.dtype or self._description.io_dtype
        shape = rows[tensor] if tensor in rows else self._sizes.shape(dims)
        if tensor.ragged_offsets is None:
            value = graph.input(TensorType(dtype, shape), _port_name(tensor))
            self._define(tensor, value, None)
            declared = tuple(None if isinstance(d, str) and tensor in rows else d for d in dims)
            self._terminals[value] = self._terminal(tensor, declared)
            return
        axes = self._axes.get(tensor, ragged.BATCH_FIRST)
        terminal = ragged.packed_terminal(tensor, dtype, dims, axes)
        self._flow.packed[tensor] = Packed(terminal, self._buffer(terminal), axes)
        self._describe(tensor, TensorType(dtype, shape), ragged.ragged_order(len(shape), axes))
        # Other nodes see it dense, which is enough to infer their dims before they are refused.
        self._values[tensor], self._orders[tensor] = graph.phantom(TensorType(dtype, shape)), ()

    def _buffer(self, terminal: Terminal) -> Value:
        features = (dim for dim in terminal.dims if isinstance(dim, int))
        type = TensorType(terminal.dtype, (self._sizes.steps(), *features))
        value = self._graph.input(type, _port_name(terminal.tensor))
        self._terminals[value] = terminal
        return value

    def _output(self, tensor: Descriptor, in_place: bool) -> tuple[Terminal, Value]:
        value = self._values[tensor]
        type, strides = self._graph.type(value), tensor.declared.strides
        lengths = self._flow.of(tensor)
        if tensor.ragged_offsets is not None and lengths is None:
            self._flow.refusals.append(
                f"{tensor} cannot be ragged: it has no batch and time that stem from a ragged input"
            )
        if tensor.ragged_offsets is None or lengths is None:
            terminal = self._terminal(tensor, self._sizes.shown(type.shape))
            least = [dim if isinstance(dim, int) else 1 for dim in type.shape]
            if terminal.given and tensor.ragged_offsets is None and not keeps_apart(least, terminal.given):
                raise ModelError(f"{tensor}: with the strides {strides}, elements of an output overlap")
            return terminal, value
        terminal = ragged.packed_terminal(tensor, type.dtype, self._sizes.shown(type.shape), lengths.axes)
        self._describe(tensor, type, ragged.ragged_order(len(type.shape), lengths.axes))
        return terminal, self._flow.pack(terminal, self._buffer(terminal) if in_place else None)

    def _node(self, node: DescriptorNode) -> None:
        operands = [None if x is None else self._values[x] for x in node.inputs]
        lengths = self._flow.enter(node, operands)
        if node.op == CALL:
            results = call(self._graph, self._sizes, node, operands)
        else:
            results = self._scan(node, operands) if node.op == SCAN else self._op(node, operands)
        self._sizes.refuse_fixed(label(node))
        method = None if node.op == CALL else COMPOSITES[node.op].method
        names = [x.name for x in COMPOSITES[node.op].given_operands] if method else []
        place = names.index(method.strides_like) if method and method.strides_like else int(node.op == SCAN)
        like = node.inputs[place] if place < len(node.inputs) else None
        for tensor, value in zip(node.outputs, results, strict=True):
            dtype = self._graph.type(value).dtype
            default = self._default(tensor) if dtype.is_float and not (method and method.own_dtype) else dtype
            with blaming(label(node)):
                self._define(tensor, self._graph.cast(value, tensor.declared.dtype or default), like)
        self._flow.leave(node, lengths)

    def _op(self, node: DescriptorNode, operands: Sequence[Value | None]) -> Sequence[Value]:
        graph, spec = self._graph, COMPOSITES[node.op]
        assert spec.method is not None
        present = {
            n: (x or Descriptor(), graph.type(value).dtype)
            for n, (x, value) in enumerate(zip(node.inputs, operands, strict=True))
            if value is not None
        }
        compute = node.compute_dtype or self._description.compute_dtype
        with blaming(label(node)):
            wanted = operand_dtypes(
                spec.method, list(present.values()), compute, list(map(self._default, node.outputs))
            )
        dtypes = dict(zip(present, wanted, strict=True))
        cast = [value and graph.cast(value, dtypes[n]) for n, value in enumerate(operands)]
        attributes = {n: x for n, x in node.attribute_values.items() if not spec.attributes[n].is_default(x)}
        if spec.sized_by:
            own = {name: x for name, x in attributes.items() if name in COMPOSITES[spec.sized_by].attributes}
            cast[:0] = graph.add(authored(spec.sized_by, spec.title, node.name, cast, 1, attributes=own))
        return graph.add(
            authored(node.op, spec.title, node.name, cast, len(node.outputs), attributes=attributes)
        )

    def _scan(self, node: DescriptorNode, operands: Sequence[Value | None]) -> Sequence[Value]:
        """Adds a scan and its body. Float carries have the dtype of virtual tensors from the first step."""
        graph, body, count = self._graph, node.body, len(node.inputs) - 1 - node.attributes.sequences
        assert body is not None
        given = [value for value in operands[1:] if value is not None]
        for n, carry in enumerate(body.inputs[: max(count, 0)]):
            if graph.type(given[n]).dtype.is_float or carry.declared.dtype:
                given[n] = graph.cast(given[n], self._default(carry))
        with graph.region():
            for n, (tensor, value) in enumerate(zip(body.inputs, given, strict=True)):
                type = graph.type(value)
                if n >= count and not type.shape:
                    raise ModelError(f"{label(node)}: xs: expected a first axis to scan along, got a scalar")
                step = graph.input(type if n < count else replace(type, shape=type.shape[1:]))
                self._define(tensor, graph.cast(step, tensor.declared.dtype or type.dtype), None)
            for inner in body.nodes:
                self._node(inner)
            for tensor in body.outputs:
                if tensor in self._flow.packed:
                    self._flow.refusals.append(f"{label(node)} cannot take the ragged {tensor} into its body")
            results = [self._values[tensor] for tensor in body.outputs]
            for n, (result, first) in enumerate(zip(results, given[: max(count, 0)], strict=False)):
                if graph.type(result).dtype.is_float and graph.type(first).dtype.is_float:
                    results[n] = graph.cast(result, graph.type(first).dtype)
            region, captured = graph.closed(results)
        inputs, attributes = [operands[0], *given, *captured], dict(node.attribute_values)
        extras = {"attributes": attributes, "regions": (region,), "captures": len(captured)}
        return graph.add(authored(SCAN, title_of(node), node.name, inputs, len(node.outputs), **extras))

    def _define(self, tensor: Descriptor, value: Value, like: Descriptor | None) -> None:
        type, declared = self._graph.type(value), tensor.declared
        inferred = self._sizes.shown(type.shape)
        is_input = value.producer is None and tensor.uid is not None
        if (
            declared.dims is not None
            and not is_input
            and not (
                len(declared.dims) == len(inferred)
                and all(map(self._sizes.agrees, declared.dims, type.shape))
            )
        ):
            raise ModelError(f"{tensor} is declared with dims {declared.dims}, but they are {inferred}")
        if declared.strides is not None and len(declared.strides) != len(inferred):
            raise ModelError(
                f"{tensor}: expected a stride for each of its dims {inferred}, got {declared.strides}"
            )
        order = self._orders[like] if like else ()
        if (given := _given(tensor)) is not None:
            order = stride_order(type.shape, given)
        self._values[tensor] = value
        self._describe(tensor, type, order if len(order) == len(inferred) else tuple(range(len(inferred))))

    def _describe(self, tensor: Descriptor, type: TensorType, order: tuple[int, ...]) -> None:
        self._orders[tensor], shown = order, self._sizes.shown
        tensor.inferred = TensorLayout(type.dtype, shown(type.shape), shown(dense_strides(type.shape, order)))

    def _terminal(self, tensor: Descriptor, dims: tuple[int | str | None, ...]) -> Terminal:
        assert tensor.inferred.dtype is not None
        return Terminal(tensor, tensor.inferred.dtype, dims, self._orders[tensor], _given(tensor))

    def _default(self, tensor: Descriptor) -> DType:
        graph = self._description
        return tensor.declared.dtype or (
            graph.io_dtype if tensor in self._outputs else graph.intermediate_dtype
        )


def _given(tensor: Descriptor) -> tuple[int, ...] | None:
    strides = tensor.declared.strides
    return None if strides is None else tuple(map(int, strides))


def _port_name(tensor: Descriptor) -> str:
    return tensor.name or str(tensor.uid)


def _info(port: Terminal | Longest) -> TensorInfo:
    if isinstance(port, Longest):
        return TensorInfo(port.name, DType.I64.numpy, ())
    return TensorInfo(_port_name(port.tensor), port.dtype.numpy, port.dims)
