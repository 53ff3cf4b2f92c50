"""`explain -o FILE.html` writes one page that lists each kernel with its shape, its time and its floor."""

import html
import json
import re
from pathlib import Path

import numpy as np
import onnx

from support.graphs import parse_model


def rows_of(page):
    rows = re.findall(r"<tr class=.*", page)
    return [[html.unescape(cell) for cell in re.findall(r"<td>(.*?)</td>", row)] for row in rows]


def test_each_kernel_has_a_row_with_its_shape_its_time_and_its_floor(command):
    text = "g (float[50, 40] x) => (float[50, 24] y) { y = MatMul(x, w) }"
    onnx.save(parse_model(text, {"w": np.ones((40, 24), np.float32)}), "net.onnx")
    assert command("explain", "net.onnx", "-o", "page.html").status == 0
    page = Path("page.html").read_text()
    ((name, engine, shape, time, _, floor, *_),) = rows_of(page)
    assert (name, engine, shape) == ("contraction0", "cpu", "M=50 N=24 K=40")
    assert float(time.replace(",", "")) > 0 and float(floor.replace(",", "")) > 0
    assert "a call takes" in page and not re.search(r"<script|<link|src=|url\(", page)


def test_the_page_has_the_summary_and_the_kernels_of_the_report(command, device):
    done = command("explain", "layer.onnx", "-o", "page.html", "--json", "--device", device)
    page = Path("page.html").read_text()
    assert [row[0] for row in rows_of(page)] == [x["name"] for x in json.loads(done.out)["kernels"]]
    assert f"recurrences: {int(device != 'reference')} of 1 fused" in page


def test_a_name_stays_text(command):
    model = parse_model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    model.graph.node[0].name = '"><script>&é\x00'
    onnx.save(model, "net.onnx")
    assert command("explain", "net.onnx", "-o", "page.html").status == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<script" not in page and rows_of(page)[0][-1].startswith('"><script>&é\\x00')


def test_another_kind_of_file_is_not_overwritten(command):
    done = command("explain", "layer.onnx", "-o", "feeds.npz")
    assert done.status == 2 and "ends in .html or .dot" in done.err
    assert "X" in np.load("feeds.npz")
