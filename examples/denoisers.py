"""Joins DTLN or GTCRN with its FFTs and its overlap-add, into one model that takes samples and gives samples.

The published files work on spectra, and leave the rest to their users. Here it is all one graph, and so one
native call: `samples` and `state` go in, and `clean` and `next_state` come out. As a program, it saves that
model as a plan, from which `recurro compile` makes an object for examples/c/denoise.c.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import recurro

BLOCK = 512
STATE = {"next_state": "state"}

#: From a block of samples and the network's states to a clean block and their next states.
Enhancer = Callable[[recurro.Graph, Any, Sequence[Any]], tuple[Any, Sequence[Any]]]


class Denoiser(NamedTuple):
    """A frame has `hop` samples at 16 kHz, and each comes out `delay` samples later."""

    graph: recurro.Graph
    hop: int

    @property
    def delay(self) -> int:
        return BLOCK - self.hop


def dtln(first: Path, second: Path) -> Denoiser:
    """The first network masks the spectrum, and the second works on the samples that are left."""

    def enhance(g: recurro.Graph, block: Any, states: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        spectrum = _spectrum(g, block)
        magnitude = g.reshape(g.reduce_l2(spectrum, [-1]), [1, 1, -1])
        mask, first_state = _called(g, first, input_2=magnitude, input_3=states[0])
        masked = g.reshape(_samples(g, g.mul(spectrum, g.reshape(mask, [-1, 1]))), [1, 1, BLOCK])
        clean, second_state = _called(g, second, input_4=masked, input_5=states[1])
        return clean, [first_state, second_state]

    return _overlapping(enhance, 128, [(1, 2, 128, 2)] * 2)


def gtcrn(path: Path) -> Denoiser:
    """Its window is applied twice, and its square adds up to 1 over blocks that overlap by half."""
    caches = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16), "inter_cache": (2, 1, 33, 16)}
    window = np.sqrt(np.hanning(BLOCK + 1)[:-1]).astype(np.float32)

    def enhance(g: recurro.Graph, block: Any, states: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        mix = g.reshape(_spectrum(g, g.mul(block, window)), [1, -1, 1, 2])
        clean, *following = _called(g, path, mix=mix, **dict(zip(caches, states, strict=True)))
        return g.mul(_samples(g, clean), window), following

    return _overlapping(enhance, 256, list(caches.values()))


def _called(g: recurro.Graph, path: Path, **inputs: Any) -> list[Any]:
    """Each of these networks has an output for each input, in the same order."""
    outputs = g.call(path, inputs)
    if len(outputs) != len(inputs):
        raise recurro.ModelError(
            f"{path} is another model: expected {len(inputs)} outputs, got {list(outputs)}"
        )
    return list(outputs.values())


def _spectrum(g: recurro.Graph, block: Any) -> Any:
    return g.dft(g.reshape(block, [BLOCK, 1]), onesided=True)


def _samples(g: recurro.Graph, spectrum: Any) -> Any:
    return g.reshape(g.dft(g.reshape(spectrum, [-1, 2]), inverse=True, onesided=True), [BLOCK])


def _overlapping(enhance: Enhancer, hop: int, shapes: Sequence[tuple[int, ...]]) -> Denoiser:
    """The state packs the samples before the frame, the unfinished sums, and the network's own states."""
    g, rest = recurro.Graph(name="denoiser"), BLOCK - hop
    sizes = [rest, rest, *map(math.prod, shapes)]
    samples = g.tensor(uid=1, name="samples", dims=(hop,))
    state = g.tensor(uid=2, name="state", dims=(sum(sizes),))

    history, unfinished, *flat = g.split(state, sizes, outputs=len(sizes))
    block = g.concat(history, samples, axis=0)
    enhanced, following = enhance(
        g, block, [g.reshape(x, shape) for x, shape in zip(flat, shapes, strict=True)]
    )
    sums = g.add(g.reshape(enhanced, [BLOCK]), g.pad(unfinished, [0, hop]))

    kept = [g.slice(x, [hop], [BLOCK]) for x in (block, sums)]
    g.output(g.slice(sums, [0], [hop]), uid=3, name="clean")
    g.output(g.concat(*kept, *(g.reshape(x, [-1]) for x in following), axis=0), uid=4, name="next_state")
    return Denoiser(g, hop)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--gtcrn", type=Path, metavar="gtcrn.onnx", help="GTCRN's streaming model")
    choice.add_argument(
        "--dtln", type=Path, nargs=2, metavar=("model_1.onnx", "model_2.onnx"), help="DTLN's two models"
    )


def chosen_denoiser(arguments: argparse.Namespace) -> Denoiser:
    return gtcrn(arguments.gtcrn) if arguments.gtcrn else dtln(*arguments.dtln)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("denoiser.rcr"), help="the plan to write")
    arguments = parser.parse_args()
    try:
        recurro.compile(chosen_denoiser(arguments).graph).save(arguments.output)
    except recurro.RecurroError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
