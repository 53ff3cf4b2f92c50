"""Writes docs/performance.md and the README's chart, both from the suites' pages in docs/performance."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from harness.charts import draw_speedups
from harness.page import NO_LOSSES, PAGES, Comparison, Summary, markdown_table, read_summary, template

#: The order of the table. A page's name begins with the name of its suite.
SUITES = (
    *("cpu-models", "varied-lengths", "unrolled", "streams", "cpu-layers", "cpu-training", "cpu-linear"),
    *("cpu-unedited", "gpu-unedited"),
    *("low-precision", "matrix-units", "cpu-self", "pool-threads"),
    *(
        "ragged",
        "packed",
        "penalties",
        "gpu-layers",
        "gpu-training",
        "gpu-linear",
        "gpu-eager",
        "gpu-convolutions",
        "gpu-int8",
        "gpu-streams",
        "startup",
        "sessions",
    ),
    *("memory", "scaling", "sweep"),
)
#: For each bar of the chart: its page, and the measure of a headline there.
BARS = {
    "CPU: one frame of a stream model": ("cpu-models-avx2", "stream models"),
    "CPU: a whole recording, with push_many": ("streams", "`push_many` of 1,000 frames"),
    "CPU: sequence models": ("cpu-models-avx2", "sequence models"),
    "CPU: LSTM and GRU layers": ("cpu-layers-avx2", "layers"),
    "CPU: int8 LSTM": ("low-precision-avx512", "int8 LSTM"),
    "CPU: training an LSTM": ("cpu-training-avx2", "LSTM"),
    "CPU: training a GRU": ("cpu-training-avx2", "GRU"),
    "GPU: LSTM and GRU layers, fp16": ("gpu-layers", "fp16 layers"),
    "GPU: training them, 16 bits": ("gpu-training", "LSTM and GRU, fp16 and bf16"),
    "GPU: training a cell of your own": ("gpu-training", "custom cells, bf16"),
    "GPU: linear recurrences, from one step": ("gpu-linear", "linear recurrences, bf16"),
}


def read_pages(folder: Path) -> dict[str, Summary]:
    """The summary of each page, by the page's name. A suite that is new to this file comes last."""

    def place(path: Path) -> tuple[int, str]:
        return next((n for n, x in enumerate(SUITES) if path.stem.startswith(x)), len(SUITES)), path.stem

    return {path.stem: read_summary(path) for path in sorted(folder.glob("*.md"), key=place)}


def is_shown(comparison: Comparison) -> bool:
    has_losses = comparison.losses not in ("", NO_LOSSES)
    return comparison.is_headline or (has_losses and not comparison.peer.startswith("recurro"))


def overview(pages: Mapping[str, Summary]) -> str:
    rows = []
    for name, page in pages.items():
        first_cells = [f"[{page.title}]({PAGES.name}/{name}.md)", page.hardware]
        for x in filter(is_shown, page.comparisons):
            rows.append([*first_cells, x.measure, x.peer, x.result, x.losses])
            first_cells = ["", ""]
    table = markdown_table(["suite", "hardware", "measure", "peer", "result", "losses"], rows, numbers=False)
    return template("overview").format(table=table)


def bars(pages: Mapping[str, Summary]) -> dict[str, float]:
    found = {(name, x.measure): x.result for name, p in pages.items() for x in p.comparisons if x.is_headline}
    for page, measure in BARS.values():
        if (page, measure) not in found:
            raise SystemExit(f"the chart needs the headline {measure!r} of the page {page}.md")
    return {label: float(found[place].removesuffix("x")) for label, place in BARS.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    pages = read_pages(PAGES)
    colours = ["tab:blue" if label.startswith("CPU") else "tab:green" for label in BARS]
    draw_speedups(
        PAGES.with_name("headlines.svg"), {"mean speed-up over the fastest peer": bars(pages)}, colours
    )
    PAGES.with_suffix(".md").write_text(overview(pages), encoding="utf-8")


if __name__ == "__main__":
    main()
