"""Draws the README's chart from the figures on the performance page."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

from harness.page import save_chart

# For each bar: the key of a part of the page, and the text before the figure in it.
BARS = {
    "CPU: one frame of a stream model": ("avx2", "| stream models |"),
    "CPU: a whole recording, with push_many": ("streams", "| mean |"),
    "CPU: sequence models": ("avx2", "| sequence models |"),
    "CPU: LSTM and GRU layers": ("avx2", "| layers |"),
    "CPU: int8 LSTM": ("low-precision-avx512", "| int8 LSTM against ONNX Runtime's |"),
    "CPU: training an LSTM": ("training-avx2", "| LSTM |"),
    "CPU: training a GRU": ("training-avx2", "| GRU |"),
    "H100: LSTM and GRU layers, fp16": ("gpu", "| fp16 layers against cuDNN's best algorithm |"),
    "H100: training them, 16 bits": ("gpu-training", "| LSTM and GRU against cuDNN, fp16 and bf16 |"),
    "H100: training a cell of your own": ("gpu-training", "| the five example cells against their loops"),
}


def ratio(page: str, key: str, label: str) -> float:
    found = re.search(rf"<!-- {key} -->.*?{re.escape(label)}[^\n]*?([\d.]+)x", page, re.DOTALL)
    if found is None:
        raise SystemExit(f"the page has no {label!r} in its part {key!r}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    path = parser.parse_args().page
    ratios = [ratio(path.read_text(encoding="utf-8"), *place) for place in BARS.values()]
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if name.startswith("CPU") else "tab:green" for name in BARS]
    bars = axes.barh(list(BARS), [x - 1 for x in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{x:.1f}x" for x in ratios], padding=3)
    axes.set(xscale="log", xlim=(1, 1.5 * max(ratios)), xlabel="mean speed-up over the fastest peer")
    axes.set_xticks([1, 2, 5, 10, 30], ["1", "2", "5", "10", "30"])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    save_chart(figure, path.with_name("headlines.svg"))


if __name__ == "__main__":
    main()
