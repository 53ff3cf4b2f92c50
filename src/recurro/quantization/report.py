"""What quantizing did to a model, as a table for people or as JSON for programs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recurro.quantization.speed import Speed
from recurro.quantization.writing import Level
from recurro.tables import counted, table, wrapped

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
    #: The sizes of the models as files with their weights, or None beyond protobuf's limit.
    bytes_before: int | None = None
    bytes: int | None = None
    #: Without a `speed`, `not_timed` says why the model could not be run.
    speed: Speed | None = None
    not_timed: str | None = None

    def share(self, level: Level) -> float:
        """Of the weights that run, those at this level or above."""
        running = [x for x in self.layers if x.runs]
        return sum(x.weights for x in running if x.level >= level) / max(sum(x.weights for x in running), 1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "bytes_before": self.bytes_before,
            "bytes": self.bytes,
            "speed": self.speed and asdict(self.speed),
            "not_timed": self.not_timed,
            "feeds": self.feeds,
            "states": dict(self.states),
            "max_error": self.max_error,
            "int8_weights": self.share(Level.WEIGHTS),
            "integer_products": self.share(Level.INTEGER),
            "outputs": [{"name": name, "error": error} for name, error in self.errors.items()],
            "layers": [asdict(x) | {"level": FORMS[x.level]} for x in self._dearest_first()],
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
                f"Errors are relative RMS over {counted(self.feeds, 'feed')}"
                if self.feeds
                else "No output was measured, for want of data. Errors are the weights' own, as relative RMS"
            )
            + f"; max_error is {self.max_error:g}."
        )
        return "\n\n".join([*parts, f"{self._size_line()}\n{wrapped(self._speed_line())}"])

    def _size_line(self) -> str:
        before, after = (f"{n:,} bytes" if n else "over 2 GiB" for n in (self.bytes_before, self.bytes))
        share = f" ({self.bytes / self.bytes_before:.0%})" if self.bytes and self.bytes_before else ""
        return f"size: {before} before, {after} after{share}"

    def _speed_line(self) -> str:
        if (speed := self.speed) is None:
            hint = "" if self.feeds else "; calibration data would let the model run"
            return f"speed: not measured{hint} ({self.not_timed})"
        shapes = ", ".join(f"{name}{shape}" for name, shape in speed.shapes.items())
        return (
            f"speed: {speed.before * 1e6:,.1f} us a call before, {speed.after * 1e6:,.1f} us after "
            f"({speed.before / speed.after:.2f}x as fast), on this CPU, "
            f"with {'the first feed' if self.feeds else 'generated inputs'}: {shapes}"
        )

    def _dearest_first(self) -> list[LayerReport]:
        return sorted(self.layers, key=lambda x: -max(x.weights_error or 0, x.integer_error or 0))


def _form(layer: LayerReport) -> str:
    return FORMS[layer.level] + (f": {layer.reason}" if layer.reason else "")


def _shown(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}" if error < 1e-4 else f"{error:.4f}"
