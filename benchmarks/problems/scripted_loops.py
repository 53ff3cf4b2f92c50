"""Loops whose sizes follow the data or the trips, as people write them for `torch.jit.script`."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from recurro.bench.agreement import Arrays


class Looping(nn.Module):
    """A small cell. Most loops take `x` [T, B, hidden] and the length of each of its rows."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.input, self.recurrent = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)

    def cell(self, x: Tensor, h: Tensor) -> Tensor:
        return torch.tanh(self.input(x) + self.recurrent(h))


class MaskedRows(Looping):
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        h = torch.zeros_like(x[0])
        for t in range(x.size(0)):
            live = lengths > t
            h[live] = self.cell(x[t][live], h[live])
        return h


class IndexedRows(Looping):
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        h, total = torch.zeros_like(x[0]), torch.zeros_like(x[0, 0])
        for t in range(x.size(0)):
            rows = torch.nonzero(lengths > t).view(-1)
            if rows.size(0) > 0:
                new = self.cell(x[t].index_select(0, rows), h[rows])
                h[rows] = new
                total = total + new.mean(0)
        return h + total


class Halting(Looping):
    """Each row shrinks until it is small."""

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        h = x[0] * lengths.unsqueeze(1)
        live = h.abs().sum(1) > 1
        while bool(live.any()):
            rows = h[live]
            h[live] = rows * (0.95 + 0.01 * self.cell(rows, rows))
            live = h.abs().sum(1) > 1
        return h


class Shrinking(Looping):
    """Drops the rows that have ended."""

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        h, last, rows = torch.zeros_like(x[0]), torch.zeros_like(x[0]), torch.arange(x.size(1))
        for t in range(x.size(0)):
            keep = lengths[rows] > t
            if not bool(keep.all()):
                h, rows = h[keep], rows[keep]
            h = self.cell(x[t][rows], h)
            last[rows] = h
        return last


class Transducer(nn.Module):
    """Batched greedy decoding of an RNN-T, with up to three tokens for each frame."""

    def __init__(self, hidden: int, blank: int = 128) -> None:
        super().__init__()
        self.blank, self.embedding, self.lstm = blank, nn.Embedding(blank, hidden), nn.LSTM(hidden, hidden)
        self.prediction, self.joint = nn.Linear(hidden, hidden), nn.Linear(hidden, blank + 1)
        self.joint.bias.data[blank] += 1.2

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        h, c, predicted = torch.zeros_like(x[:1]), torch.zeros_like(x[:1]), torch.zeros_like(x[0])
        tokens, counts = torch.zeros(x.size(1), 3 * x.size(0), dtype=torch.long), torch.zeros_like(lengths)
        for t in range(x.size(0)):
            live, emitted = lengths > t, 0
            while bool(live.any()) and emitted < 3:
                asked = live.nonzero()[:, 0]
                best = self.joint(torch.relu(x[t][asked] + predicted[asked])).log_softmax(-1).argmax(-1)
                emits = best != self.blank
                rows, live = asked[emits], torch.zeros_like(live)
                live[rows] = torch.ones_like(rows, dtype=torch.bool)
                if rows.numel() > 0:
                    tokens[rows, counts[rows]] = best[emits]
                    counts[rows] += 1
                    y, state = self.lstm(self.embedding(best[emits]).unsqueeze(0), (h[:, rows], c[:, rows]))
                    h[:, rows], c[:, rows] = state
                    predicted[rows] = self.prediction(y[0])
                emitted += 1
        return tokens


class LastEntry(Looping):
    def forward(self, x: Tensor) -> Tensor:
        ys = [torch.zeros_like(x[0])]
        for t in range(x.size(0)):
            ys.append(self.cell(x[t], ys[-1]))
        return torch.stack(ys)


class AnyEntry(Looping):
    def forward(self, x: Tensor) -> Tensor:
        ys = [torch.zeros_like(x[0]), x[0]]
        for t in range(x.size(0)):
            ys.append(self.cell(x[t] + ys[t // 2], ys[len(ys) - 1] - ys[-2]))
        return torch.stack(ys)


class AllEntries(Looping):
    """Attends to all its earlier results."""

    def forward(self, x: Tensor) -> Tensor:
        ys = [torch.zeros_like(x[0])]
        for t in range(x.size(0)):
            memory = torch.stack(ys, 1)
            weights = torch.softmax(torch.bmm(memory, x[t].unsqueeze(2)), 1)
            ys.append(self.cell(x[t], (weights * memory).sum(1)))
        return torch.stack(ys)


class UntilSmall(Looping):
    def forward(self, x: Tensor) -> Tensor:
        ys = [x[0]]
        while bool(ys[-1].abs().sum() > 1e-3):
            ys.append(ys[-1] * (0.98 + 0.01 * self.cell(x[1], ys[-1])))
        return torch.stack(ys)


class SomeEntries(Looping):
    """The data decides how many entries each step appends."""

    def forward(self, x: Tensor) -> Tensor:
        ys = [torch.zeros_like(x[0])]
        for t in range(x.size(0)):
            count, more = 0, True
            while more and count < 3:
                y = self.cell(x[t], ys[-1])
                more = bool(y[0, 0] > 0)
                if more:
                    ys.append(y)
                count += 1
        return torch.stack(ys)


class UnequalEntries(Looping):
    """Lists the results of the live rows, and feeds each step the sum of the entry before."""

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        ys = [torch.zeros_like(x[0])]
        for t in range(x.size(0)):
            ys.append(self.cell(x[t][lengths > t], ys[-1].sum(0, keepdim=True) / x.size(1)))
        return torch.cat(ys)


#: Each row's module, and its steps, batch and hidden size.
LOOPS: dict[str, tuple[Callable[[int], nn.Module], int, int, int]] = {
    "rows-masked": (MaskedRows, 200, 16, 64),
    "rows-masked-wide": (MaskedRows, 100, 64, 256),
    "rows-indexed": (IndexedRows, 200, 16, 64),
    "rows-halting": (Halting, 2, 16, 64),
    "rows-shrinking": (Shrinking, 200, 16, 64),
    "rows-transducer": (Transducer, 100, 16, 320),
    "rows-listed": (UnequalEntries, 300, 4, 16),
    "rows-listed-wide": (UnequalEntries, 100, 64, 256),
    "list-last": (LastEntry, 500, 2, 16),
    "list-last-wide": (LastEntry, 500, 8, 256),
    "list-any": (AnyEntry, 500, 2, 16),
    "list-all": (AllEntries, 300, 2, 64),
    "list-until-small": (UntilSmall, 2, 2, 16),
    "list-some": (SomeEntries, 300, 1, 16),
}


def exported(name: str) -> tuple[bytes, Arrays]:
    """A row's ONNX file, whose length and batch are free, and its feeds."""
    kind, steps, batch, hidden = LOOPS[name]
    torch.manual_seed(0)
    feeds, file = {"x": torch.randn(steps, batch, hidden)}, io.BytesIO()
    axes = {"x": {0: "T", 1: "B"}}
    if name.startswith("rows"):
        feeds["lengths"], axes["lengths"] = torch.randint(steps // 3 + 1, steps + 1, (batch,)), {0: "B"}
    with warnings.catch_warnings(action="ignore"):
        scripted: Any = torch.jit.script(kind(hidden).eval())
        arguments: Any = (scripted, tuple(feeds.values()), file)
        torch.onnx.export(*arguments, dynamo=False, input_names=list(feeds), dynamic_axes=axes)
    return file.getvalue(), {key: x.numpy() for key, x in feeds.items()}
