"""Describes a stack of recurrent layers, and writes its source graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Origin, Value, add_node
from recurro.ir.source import Source, TensorInfo

#: The activation of each gate, and for an LSTM that of the cell.
_LSTM, _GRU = ("sigmoid", "sigmoid", "tanh", "sigmoid", "tanh"), ("sigmoid", "sigmoid", "tanh")
REVERSE: Mapping[str, tuple[bool, ...]] = {
    "l2r": (False,),
    "r2l": (True,),
    "bi_concat": (False, True),
    "bi_sum": (False, True),
}


@dataclass(frozen=True)
class Int8:
    """Data is Q = clamp(round(scale * v + shift), 0, 255). x is such bytes, and h and y may be."""

    scale: float
    shift: int
    weight_scales: str | tuple[float, ...]
    #: Whether the engine multiplies signed bytes.
    signed: bool
    #: Packed weights serve whatever these are.
    coded_state: bool = field(default=False, compare=False)
    coded_y: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class LayerConfig:
    """Its options are those of `recurro.RNN`, already checked. A dtype of None is `dtype`.

    Matrices are rounded to `dtype` for their products, whatever `weight_dtype` they come in.
    """

    cell: Literal["rnn", "lstm", "gru", "augru"]
    input_size: int
    hidden_size: int
    layers: int = 1
    direction: str = "l2r"
    stacking: Literal["merged", "towers"] = "merged"
    activation: str = "tanh"
    linear_before_reset: bool = True
    peepholes: bool = False
    projection_size: int = 0
    bias: bool = True
    test_scales: tuple[float, ...] = ()
    dtype: DType = DType.F32
    weight_dtype: DType | None = None
    bias_dtype: DType | None = None
    state_dtype: DType | None = None
    cell_dtype: DType | None = None
    int8: Int8 | None = None

    @property
    def activations(self) -> tuple[str, ...]:
        return {"rnn": (self.activation,), "lstm": _LSTM}.get(self.cell, _GRU)

    @property
    def groups(self) -> int:
        return len(REVERSE[self.direction])

    @property
    def output_size(self) -> int:
        return (self.projection_size or self.hidden_size) * (2 if self.direction == "bi_concat" else 1)

    @cached_property
    def states(self) -> tuple[TensorInfo, ...]:
        count, sizes = self.layers * self.groups, (self.projection_size or self.hidden_size, self.hidden_size)
        state_dtype = DType.U8 if self.int8 and self.int8.coded_state else self.state_dtype
        both = zip("hc", (state_dtype, self.cell_dtype), sizes, strict=True)
        infos = [
            TensorInfo(name, (dtype or self.dtype).numpy, (count, "B", size)) for name, dtype, size in both
        ]
        return tuple(infos[: 2 if self.cell == "lstm" else 1])

    @cached_property
    def weights(self) -> tuple[TensorInfo, ...]:
        """With torch.nn's names and order. Peepholes are those of the gates i, f and o.

        In int8 each matrix also has its channels' steps, and a bias."""
        return tuple(
            TensorInfo(f"{role}_l{layer}{suffix}", self._dtype_of(role).numpy, shape)
            for layer in range(self.layers)
            for suffix in ("", "_reverse")[: self.groups]
            for role, shape in self.shapes(layer).items()
        )

    def shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Of one direction's weights, by role."""
        hidden, shown = self.hidden_size, self.projection_size or self.hidden_size
        units = hidden * min(len(self.activations), 4)
        width = self.input_size if not layer else shown if self.stacking == "towers" else self.output_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (units, width), "weight_hh": (units, shown)}
        shapes |= {"bias_ih": (units,), "bias_hh": (units,)} if self.bias else {}
        shapes |= {"weight_hr": (shown, hidden)} if self.projection_size else {}
        for role, (rows, *others) in tuple(shapes.items()) if self.int8 else ():
            shapes |= {role.replace("weight", own): (rows,) for own in ("step", "bias") if others}
        return shapes | ({"weight_peephole": (3 * hidden,)} if self.peepholes else {})

    def _dtype_of(self, role: str) -> DType:
        is_vector = role not in ("weight_ih", "weight_hh", "weight_hr")
        if self.int8 and not is_vector:
            return DType.I8
        return (self.bias_dtype if is_vector else self.weight_dtype) or self.dtype


def layer_source(
    config: LayerConfig,
    *,
    states: bool,
    lengths: DType | None = None,
    masks: bool = False,
    packed: bool = False,
) -> Source:
    """Its outputs are y and the final states. Its inputs, of those that it has, are x [T, B, I], an AUGRU's
    attention [T, B], the initial states, the weights, the lengths [B], and for each layer but the last a mask
    that multiplies its merged output.

    If it is `packed`, its sequences are [N, 1, ...], and in place of the lengths it takes the spans of a
    packed scan and a tensor [T] as long as the longest row."""
    leading: tuple[str | int, ...] = ("N", 1) if packed else ("T", "B")
    data, shown = config.dtype.numpy, (*leading, config.output_size)
    int8, coded = config.int8, DType.U8.numpy
    infos = [TensorInfo("x", coded if int8 else data, (*leading, config.input_size))]
    infos += [TensorInfo("attention", data, ("T", "B"))] * (config.cell == "augru")
    infos += [*(config.states if states else ()), *config.weights]
    infos += [TensorInfo("lengths", lengths.numpy, ("B",))] if lengths else []
    if packed:
        infos += [
            TensorInfo("lengths", DType.I64.numpy, (2, "B")),
            TensorInfo("longest", DType.I64.numpy, ("T",)),
        ]
    infos += [TensorInfo(f"mask_l{n}", data, shown) for n in range(config.layers - 1) if masks]
    inputs = {info.name: Value(name=info.name) for info in infos}
    nodes: list[Node] = []
    add = partial(add_node, nodes)

    def recoded(op: str, x: Value) -> Value:
        return add(op, x, scale=int8.scale, shift=int8.shift) if int8 else x

    coded_state, coded_y = (int8.coded_state, int8.coded_y) if int8 else (False, False)
    first = inputs | ({"h": recoded("data_values", inputs["h"])} if states and coded_state else {})
    y, finals, count = inputs["x"], [], len(config.weights) // config.layers
    weights = [inputs[info.name] for info in config.weights]
    for n in range(config.layers):
        operands = (
            y,
            *map(first.get, ("lengths", "attention", "h", "c")),
            *weights[n * count :][:count],
            *([inputs["longest"]] if packed else []),
        )
        y, *last = outputs = tuple(Value() for _ in range(1 + len(config.states)))
        origin = Origin(config.cell.upper())
        attributes = _attributes(config, n) | {"packed": packed}
        nodes.append(Node("layer", operands, outputs, attributes, name=f"l{n}", origin=origin))
        finals.append(last)
        y = add("mul", y, inputs[f"mask_l{n}"]) if f"mask_l{n}" in inputs else y
        y = recoded("data_codes", y) if coded_y or n < config.layers - 1 else y
    joined = [add("concat", *each, axis=0) for each in zip(*finals, strict=True)]
    joined[0] = recoded("data_codes", joined[0]) if coded_state else joined[0]
    results = [add("cast", x, to=DType.of(info.dtype)) for x, info in zip(joined, config.states, strict=True)]
    graph = IRGraph(tuple(inputs.values()), tuple(nodes), (y, *results))
    graph.number_sources()
    described = (TensorInfo(f"final {info.name}", info.dtype, info.shape) for info in config.states)
    return Source(graph, tuple(infos), (TensorInfo("y", coded if coded_y else data, shown), *described))


def _attributes(config: LayerConfig, layer: int) -> dict[str, Any]:
    gru = "linear_before_reset_gru" if config.linear_before_reset else "gru"
    is_open = config.stacking == "towers" and layer < config.layers - 1
    coded: dict[str, Any] = {}
    if int8 := config.int8:
        # An LSTM's h goes only into products, which round it anyway.
        coded = {"data_scale": int8.scale, "data_shift": int8.shift, "signed": int8.signed}
        coded["rounds_state"] = int8.coded_state and config.cell == "gru"
    return coded | {
        "cell": config.cell if config.cell in ("rnn", "lstm") else gru,
        "roles": tuple(config.shapes(layer)),
        "reverse": REVERSE[config.direction],
        "merge": "none" if is_open else "sum" if config.direction == "bi_sum" else "concat",
        "index": layer,
        "activations": config.activations,
        "scales": config.test_scales,
    }
