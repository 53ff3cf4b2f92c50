"""A cell of plain ops as an ONNX Scan model, with seeded feeds and the right outputs.

layer = ScanLayer("projected_lstm", input_size=6, hidden_size=20)
feeds = layer.feeds(steps=5, batch=3)
assert_outputs_match(recurro.compile(layer.model()).run(feeds), layer.expected(feeds))
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from support.graphs import TYPE_NAMES, parse_model
from support.scan_cells import CELLS, EPSILON


@dataclass(frozen=True)
class ScanLayer:
    """A Scan over one of `CELLS`, whose length and batch are free."""

    name: str
    input_size: int = 6
    hidden_size: int = 20
    projection_size: int = 12
    dtype: str = "float32"
    seed: int = 0

    @property
    def cell(self):
        return CELLS[self.name]

    @property
    def sizes(self):
        hidden = self.hidden_size
        return {
            "I": self.input_size,
            "H": hidden,
            "P": self.projection_size,
            "D": 2 * hidden,
            "G": 4 * hidden,
        }

    def weights(self):
        rng, weights = np.random.default_rng(self.seed), {}
        for name, letters in self.cell.weights.items():
            shape = [self.sizes[letter] for letter in letters]
            scale = shape[0] ** -0.5 if len(shape) == 2 else 1
            weights[name] = (rng.uniform(-1, 1, shape) * scale).astype(self.dtype)
        return weights

    def model(self):
        cell = self.cell

        def declare(widths, pattern, leading):
            return ", ".join(
                f"{TYPE_NAMES[self.dtype]}[{leading}, {self.sizes[width]}] {pattern.format(name)}"
                for name, width in widths.items()
            )

        y = {"y": cell.output}
        operands = [f"{name}_first" for name in cell.carries] + [f"{name}_all" for name in cell.sequences]
        graph = f"""
            layer ({declare(cell.carries, "{}_first", "N")}, {declare(cell.sequences, "{}_all", "T, N")})
                => ({declare(cell.carries, "{}_last", "N")}, {declare(y, "{}_all", "T, N")}) {{
                {", ".join(self._output_names())} = Scan <
                    num_scan_inputs = {len(cell.sequences)},
                    scan_input_directions = {[int(cell.reverse)] * len(cell.sequences)},
                    scan_output_directions = {[int(cell.reverse)]},
                    body = step ({declare(cell.carries | cell.sequences, "{}", "N")})
                        => ({declare(cell.carries, "{}_next", "N")}, {declare(y, "{}", "N")})
                        {{ {cell.body} }}
                > ({", ".join(operands)})
            }}
        """
        scalars = {"one": 1, "epsilon": EPSILON}
        used = {name: np.array(value, self.dtype) for name, value in scalars.items() if name in cell.body}
        return parse_model(graph, self.weights() | used)

    def feeds(self, steps, batch, seed=0):
        rng = np.random.default_rng([self.seed, seed, steps, batch])
        shapes = {f"{name}_first": (batch, self.sizes[w]) for name, w in self.cell.carries.items()}
        shapes |= {f"{name}_all": (steps, batch, self.sizes[w]) for name, w in self.cell.sequences.items()}
        return {name: rng.uniform(-1, 1, shape).astype(self.dtype) for name, shape in shapes.items()}

    def expected(self, feeds):
        cell = self.cell
        weights = SimpleNamespace(**{name: w.astype(np.float64) for name, w in self.weights().items()})
        carries = [feeds[f"{name}_first"].astype(np.float64) for name in cell.carries]
        sequences = [feeds[f"{name}_all"].astype(np.float64) for name in cell.sequences]
        steps, batch, _ = sequences[0].shape
        y = np.zeros((steps, batch, self.sizes[cell.output]))
        for t in reversed(range(steps)) if cell.reverse else range(steps):
            *carries, y[t] = cell.step(weights, *carries, *(sequence[t] for sequence in sequences))
        return {n: v.astype(self.dtype) for n, v in zip(self._output_names(), [*carries, y], strict=True)}

    def _output_names(self):
        return [*(f"{name}_last" for name in self.cell.carries), "y_all"]
