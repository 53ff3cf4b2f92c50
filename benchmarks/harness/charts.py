"""Draws speed-ups as horizontal bars, on a logarithmic axis on which 1 means no gain."""

from collections.abc import Mapping, Sequence
from pathlib import Path

#: A ratio for each row, by the row's name.
Ratios = Mapping[str, float]

_TICKS = (0.2, 0.5, 1, 2, 5, 10, 30)


def draw_speedups(path: Path, panels: Mapping[str, Ratios], colours: Sequence[str] | None = None) -> None:
    """Writes an SVG file with the panels side by side. The same ratios give the same bytes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.22 * max(map(len, panels.values()))), layout="constrained")
    (row_of_axes,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, ratios) in zip(row_of_axes, panels.items(), strict=True):
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=9)
        axes.set(xscale="log", xlabel=title)
        axes.set_xticks(_TICKS, map(str, _TICKS))
        least, most = min(ratios.values()), max(1, *ratios.values())
        axes.set(xlim=(1 if least >= 1 else least / 1.5, 1.5 * most), ylim=(len(ratios) - 0.4, -0.6))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": path.name}):
        figure.savefig(path, metadata={"Date": None})
