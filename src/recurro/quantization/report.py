"""What quantizing did to a model, as a table for people or as JSON for programs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recurro.printable import table
from recurro.quantization.writing import Level

FORMS = {Level.FLOAT: "float", Level.WEIGHTS: "int8 weights", Level.INTEGER: "int8"}


@dataclass(frozen=True)
class LayerReport:
    """One product. The errors are those that it causes alone, with only its weights in int8, and in full."""

    name: str
    op: str
    weights: int
    level: Level
    weights_error: float | None
    integer_error: float | None
    #: Why it is not at a higher level.
    reason: str | None
    runs: bool


@dataclass(frozen=True)
class Report:
    """Without `feeds`, there are no `errors` of outputs, and a layer's error is that of its weights."""

    feeds: int
    states: Mapping[str, str]
    max_error: float
    errors: Mapping[str, float]
    layers: Sequence[LayerReport]

    def share(self, level: Level) -> float:
        """Of the weights that run, those at this level or above."""
        running = [x for x in self.layers if x.runs]
        return sum(x.weights for x in running if x.level >= level) / max(sum(x.weights for x in running), 1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "feeds": self.feeds,
            "states": dict(self.states),
            "max_error": _finite(self.max_error),
            "int8_weights": self.share(Level.WEIGHTS),
            "integer_products": self.share(Level.INTEGER),
            "outputs": [{"name": name, "error": _finite(error)} for name, error in self.errors.items()],
            "layers": [
                {key: _finite(value) for key, value in asdict(x).items()} | {"level": FORMS[x.level]}
                for x in self._dearest_first()
            ],
        }

    def __str__(self) -> str:
        if not self.layers:
            return "Nothing was quantized: the model has no product with stored weights in float."
        rows = [
            [x.name, x.op, f"{x.weights:,}", _shown(x.weights_error), _shown(x.integer_error), _form(x)]
            for x in self._dearest_first()
        ]
        parts = [table(["layer", "op", "weights", "error: weights", "both", "runs as"], rows)]
        if self.feeds:
            notes = dict.fromkeys(self.states, "a state, so max_error does not bound it")
            notes = notes if len(notes) < len(self.errors) else {}
            rows = [[name, _shown(error), notes.get(name, "")] for name, error in self.errors.items()]
            parts.append(table(["output", "error against float32", ""], rows))
        parts.append(
            f"{self.share(Level.WEIGHTS):.0%} of the weights{' that run' * bool(self.feeds)} are int8, "
            f"and {self.share(Level.INTEGER):.0%} are multiplied in integers.\n"
            + (
                f"Errors are relative RMS over {self.feeds:,} feed{'s' * (self.feeds > 1)}"
                if self.feeds
                else "No output was measured, for want of data. Errors are the weights' own, as relative RMS"
            )
            + f"; max_error is {self.max_error:g}."
        )
        return "\n\n".join(parts)

    def _dearest_first(self) -> list[LayerReport]:
        return sorted(self.layers, key=lambda x: -max(x.weights_error or 0, x.integer_error or 0))


def _form(layer: LayerReport) -> str:
    return FORMS[layer.level] + (f": {layer.reason}" if layer.reason else "")


def _shown(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}" if error < 1e-4 else f"{error:.4f}"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
