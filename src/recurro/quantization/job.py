"""Quantizes one model: calibrates, chooses what stays in float, and measures the result."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from recurro.api.model import Model
from recurro.errors import InputError
from recurro.frontends.onnx import import_model
from recurro.quantization.calibration import Calibration, Outputs
from recurro.quantization.codes import ActivationCode, activation_code, rounded_weights
from recurro.quantization.measuring import error_of, errors_of
from recurro.quantization.probes import Ranges, probed
from recurro.quantization.products import WeightedNode, find_products
from recurro.quantization.report import LayerReport, Report
from recurro.quantization.running import model_of
from recurro.quantization.search import Costs, Measure, chosen_levels, costs_of
from recurro.quantization.writing import Level, Levels, quantized_model, trial_of

#: Each layer's own error is measured on at most so many recordings, and so many frames of them.
RANKED_RECORDINGS, RANKED_FRAMES = 32, 4096
#: Operands are also tried on feeds that are this much weaker, as a pause or a far speaker is.
QUIET = 1 / 16


class QuantizeJob:
    """The `model` has been prepared."""

    def __init__(self, model: onnx.ModelProto, max_error: float, threads: int | None) -> None:
        self._model, self._max_error, self._threads = model, max_error, threads
        self._products = find_products(model)
        self._open = [product for product in self._products if not product.objection]
        self._reasons = {product: product.objection for product in self._products if product.objection}
        self._idle: set[WeightedNode] = set()

    def without_data(self) -> tuple[onnx.ModelProto, Report]:
        errors = {
            p: error_of([rounded_weights(p.weights, p.axis)], [p.weights], [p.weights]) for p in self._open
        }
        levels = {p: Level(error <= self._max_error) for p, error in errors.items()}
        layers = self._layers(levels, {p: {Level.WEIGHTS: error} for p, error in errors.items()})
        return quantized_model(self._model, levels, {}), Report(0, {}, self._max_error, {}, layers)

    def calibrated(
        self, judge: Model, data: Calibration, weights_only: bool
    ) -> tuple[onnx.ModelProto, Report]:
        """The `judge` is the original model."""
        sample = data.sample(RANKED_RECORDINGS, RANKED_FRAMES)
        quiet, want = sample.scaled(QUIET), _right_outputs(judge, data)
        usual = want if sample is data else sample.play(judge, {})
        ranges, quiet_ranges = self._ranges(data, quiet)
        codes = self._codes(ranges, weights_only)
        trial = trial_of(self._model, list(ranges), codes)
        tried = self._compiled(trial.model)

        def measure_on(feeds: Calibration, right: Outputs, size: Outputs | None = None) -> Measure:
            return lambda levels: _worst(errors_of(feeds.play(tried, trial.feeds(levels)), right, size), data)

        costs = costs_of({p: Level(1 + (p in codes)) for p in ranges}, measure_on(sample, usual))
        # Where an operand shrinks with the input and the model makes up for that, it amplifies the rounding.
        shrinking = [p for p in codes if 0 < 2 * np.ptp(quiet_ranges.get(p, 0)) < np.ptp(ranges[p])]
        shrinking = [p for p in shrinking if costs[p][Level.INTEGER] <= self._max_error]
        allowed = dict(costs)
        if shrinking:
            measure = measure_on(quiet, quiet.play(judge, {}), usual)
            for p in shrinking:
                if (error := measure({p: Level.INTEGER})) > self._max_error + measure({p: Level.WEIGHTS}):
                    self._reasons[p] = f"on feeds {1 / QUIET:g} times weaker, both give {error:.4f}"
                    allowed[p] = {Level.WEIGHTS: costs[p][Level.WEIGHTS]}

        # The trial rounds in floats, so the real model may come out a little worse. Then the aim is lowered.
        aim = self._max_error
        while True:
            levels = chosen_levels(allowed, measure_on(data, want), aim)
            result = quantized_model(self._model, levels, codes)
            errors = errors_of(data.play(self._compiled(result), {}), want)
            worst = _worst(errors, data)
            if worst <= self._max_error or not any(levels.values()):
                layers = self._layers(levels, costs, allowed)
                return result, Report(data.count, data.pairs, self._max_error, errors, layers)
            aim = 0.95 * aim * self._max_error / worst if aim > self._max_error / 2 else -1

    def _ranges(self, data: Calibration, quiet: Calibration) -> tuple[Ranges, Ranges]:
        """On each of the two, for the products that it runs."""
        if not self._open:
            return {}, {}
        probe = probed(self._model, self._open)
        model = self._compiled(probe.model)
        ranges = probe.ranges(data.play(model, {}))
        self._idle = set(self._open) - ranges.keys()
        self._reasons |= dict.fromkeys(self._idle, "calibration never ran it")
        try:
            return ranges, probe.ranges(quiet.play(model, {}))
        except InputError:  # Some float input is a size or an index, and no signal.
            return ranges, {}

    def _codes(self, ranges: Ranges, weights_only: bool) -> dict[WeightedNode, ActivationCode]:
        codes = {}
        for product, (low, high) in () if weights_only else ranges.items():
            if not np.isfinite(high - low):
                self._reasons[product] = "calibration gave its operand NaN or infinity"
            elif low == high == 0:
                self._reasons[product] = "calibration gave its operand only zeros"
            else:
                codes[product] = activation_code(low, high)
        return codes

    def _compiled(self, model: onnx.ModelProto) -> Model:
        return model_of(import_model(model), threads=self._threads)

    def _layers(self, levels: Levels, costs: Costs, allowed: Costs | None = None) -> Sequence[LayerReport]:
        layers = []
        for p in self._products:
            level, own = levels.get(p, Level.FLOAT), costs.get(p, {})
            is_held_back = level < max((allowed or costs).get(p, ()), default=level)
            reason = "max_error" if is_held_back else self._reasons.get(p)
            errors = own.get(Level.WEIGHTS), own.get(Level.INTEGER)
            layers.append(
                LayerReport(p.name, p.op, p.weights.size, level, *errors, reason, p not in self._idle)
            )
        return layers


def _right_outputs(judge: Model, data: Calibration) -> Outputs:
    outputs = data.play(judge, {})
    for name, arrays in outputs.items():
        if any(x.dtype.kind == "f" and np.isnan(x).any() for x in arrays):
            raise InputError(f"calibration: these feeds give NaN in the output {name!r}, in float32 too")
    return outputs


def _worst(errors: Mapping[str, float], data: Calibration) -> float:
    """A state matters only through the other outputs, if there are any."""
    return max([error for name, error in errors.items() if name not in data.pairs] or errors.values())
