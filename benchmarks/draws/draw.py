"""A draw is one way to use recurro. This module draws them from a seed, and writes and reads their text."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, get_type_hints

#: These run a model of one frame.
LIVE_INTERFACES = ("stream", "pool")
ONNX_INTERFACES = ("model", "session", *LIVE_INTERFACES, "graph")
INTERFACES = (*ONNX_INTERFACES, "rnn", "torch", "recurrent")
#: The rows of each cell's weights, for each hidden unit.
LAYER_GATES = {"lstm": 4, "gru": 3, "gru-classic": 3, "rnn": 1, "rnn-relu": 1}
CUSTOM_GATES = {"layernorm": 4, "slstm": 4, "mingru": 2, "indrnn": 1, "peephole": 4}
CUSTOM_GATES |= {"lstmcell": 4, "grucell": 3}
LARGEST = {"steps": 4096, "batch": 2048, "inputs": 2048, "hidden": 2048}
#: A draw that is used step by step makes at most this many calls.
MOST_CALLS = 32
_ATTEMPTS = 100_000

#: The values that each field may take, for the fields that the user has narrowed.
Pins = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Draw:
    """A layer, its input's size, and how it is called.

    `use` is "whole" for one call, "varied" for calls of several lengths, "packed" for one call whose rows
    differ in length, and "stepwise" for a call at each step. With `threads=0` each runtime takes its default.
    """

    interface: str = "torch"
    device: str = "cpu"
    cell: str = "lstm"
    steps: int = 100
    batch: int = 1
    inputs: int = 128
    hidden: int = 128
    layers: int = 1
    directions: int = 1
    projection: int = 0
    dtype: str = "float32"
    autocast: int = 0
    use: str = "whole"
    training: int = 0
    batch_first: int = 0
    threads: int = 1

    def __str__(self) -> str:
        """The words that `read_pins` reads, without most of those that have their default value."""
        always = ("interface", "cell", *LARGEST)
        shown = [x.name for x in fields(self) if x.name in always or getattr(self, x.name) != x.default]
        return " ".join(f"{name}={getattr(self, name)}" for name in shown)

    @property
    def peer(self) -> str:
        return "onnxruntime" if self.interface in ONNX_INTERFACES and self.device == "cpu" else "torch"

    @property
    def width(self) -> int:
        """The size of h."""
        return self.projection or self.hidden

    @property
    def weight_count(self) -> int:
        depths = self.inputs + (self.layers - 1) * self.directions * self.width + self.layers * self.width
        gates = (LAYER_GATES | CUSTOM_GATES)[self.cell]
        return self.directions * self.hidden * (gates * depths + self.layers * self.projection)


@dataclass(frozen=True)
class Cap:
    """The most that one run of a draw may take, so that a sweep ends in minutes."""

    flops: float
    #: Of x and the layers' results.
    elements: float
    weights: float
    #: The steps of all layers and directions. A peer that loops in Python gets a tenth of them.
    steps: float

    def admits(self, draw: Draw) -> bool:
        rows, passes, chains = draw.steps * draw.batch, 1 + 2 * draw.training, draw.layers * draw.directions
        is_slow = draw.device == "cpu" and draw.dtype != "float32"  # the peers have few kernels for those
        # A small batch waits for the weights, and costs what eight rows do.
        flops = 2 * draw.weight_count * draw.steps * max(draw.batch, 8) * passes * (1 + 2 * is_slow)
        return (
            flops <= self.flops
            and rows * (draw.inputs + 4 * chains * draw.hidden) * passes <= self.elements
            and draw.weight_count <= self.weights
            and draw.steps * chains * passes * (1 + 9 * (draw.interface == "recurrent")) <= self.steps
        )


CAPS = {"cpu": Cap(2e10, 3e7, 2e7, 1e4), "cuda": Cap(5e11, 5e8, 3e7, 1e4)}


class _ExcludedError(Exception):
    """The pins allow none of the values that a field can take, given the fields before it."""


def read_pins(words: Sequence[str]) -> dict[str, list[Any]]:
    """Reads words such as `cell=lstm,gru`."""
    types, pins = get_type_hints(Draw), {}
    for word in words:
        name, _, values = word.partition("=")
        if name not in types or not values:
            raise ValueError(f"expected FIELD=VALUE, got {word!r}; the fields are {' '.join(types)}")
        pins[name] = [types[name](value) for value in values.split(",")]
    return pins


def draws(seed: int, pins: Pins) -> Iterator[Draw]:
    """Endless draws that suit the pins and their device's cap."""
    rng, failures = random.Random(seed), 0
    while failures < _ATTEMPTS:
        failures += 1
        try:
            kind = _kind(rng, pins)
        except _ExcludedError:
            continue
        # Only the sizes are drawn again, so that costly kinds are as common as cheap ones.
        sized = (Draw(**kind, **_sizes(rng, pins, kind)) for _ in range(100))
        if draw := next((x for x in sized if CAPS[x.device].admits(x)), None):
            failures = 0
            yield draw
    raise ValueError("no draw has these values and fits the cap on its work")


def _kind(rng: random.Random, pins: Pins) -> dict[str, Any]:
    """All of a draw but its sizes. A value that is listed twice is twice as likely."""
    kind: dict[str, Any] = {}

    def pick(name: str, *values: Any, when: bool = True) -> Any:
        allowed = [x for x in (values if when else values[:1]) if x in pins.get(name, values)]
        if not allowed:
            raise _ExcludedError
        return kind.setdefault(name, rng.choice(allowed))

    on_gpu = kind.setdefault("device", rng.choice(pins.get("device", ["cpu"]))) != "cpu"
    # A session takes only arrays on the host, so on a GPU torch would be no fair peer for it.
    interface = pick("interface", *(x for x in INTERFACES if x != "session" or not on_gpu), "torch", "torch")
    is_onnx, is_live = interface in ONNX_INTERFACES, interface in LIVE_INTERFACES
    has_onnx_peer, is_torch = is_onnx and not on_gpu, interface in ("torch", "recurrent")
    if interface == "recurrent":
        pick("cell", *CUSTOM_GATES)
    else:
        pick(
            "cell", *["lstm"] * 4, "gru", "gru", "gru-classic" if has_onnx_peer else "gru", "rnn", "rnn-relu"
        )
    if is_live:
        use = pick("use", "stepwise", "whole", when=interface == "stream")
    else:
        use = pick("use", "whole", "whole", "varied", "packed", "stepwise")
    pick("layers", 1, 1, 1, 2, 2, 3, 4, when=interface != "recurrent")
    pick("directions", 1, 1, 2, when=interface != "recurrent" and use != "stepwise" and not is_live)
    pick("training", 0, 1, when=is_torch or (interface == "rnn" and use != "stepwise"))
    # ONNX Runtime has no recurrent op in the other dtypes.
    others = ["float16"] if is_onnx else ["float16", "bfloat16", "bfloat16", "float64"]
    dtype = pick("dtype", *["float32"] * 5, *others)
    pick("autocast", 0, 1, when=is_torch and dtype in ("float16", "bfloat16"))
    pick("batch_first", 0, 1, when=is_torch and use != "packed")
    kind["threads"] = rng.choice(pins.get("threads", [1] if on_gpu else [0, 1]))
    return kind


def _sizes(rng: random.Random, pins: Pins, kind: Mapping[str, Any]) -> dict[str, Any]:
    def size(name: str, largest: int) -> int:
        """Even on a log scale. Half of all sizes are powers of two, as users' often are."""
        exponent = rng.uniform(0, math.log2(largest))
        drawn = 2 ** round(exponent) if rng.random() < 0.5 else round(2**exponent)
        return int(rng.choice(pins.get(name, [min(drawn, largest)])))

    is_looped = kind["use"] == "stepwise" or kind["interface"] == "stream"
    largest = LARGEST | {"steps": MOST_CALLS} if is_looped else LARGEST
    sizes = {name: size(name, x) for name, x in largest.items()}
    can_project = kind["cell"] == "lstm" and kind["interface"] in ("rnn", "torch") and sizes["hidden"] > 1
    projects = can_project and ("projection" in pins or rng.random() < 0.2)
    return sizes | {"projection": size("projection", sizes["hidden"] - 1) if projects else 0}
