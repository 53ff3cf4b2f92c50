"""Finds the speech in every recording of a folder with Silero VAD, and writes a table and a plot of it."""

import argparse
import codecs
import csv
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from rich.progress import track

import recurro
from audio_files import AudioError, audio_files, exit_with
from recurro.plan.atomic import replacing
from silero import (
    CONTEXT,
    FIXED,
    FRAME_SECONDS,
    MODEL_HELP,
    STATE,
    Segments,
    packaged_model,
    read_frames,
    speech_segments,
)

#: Past this many recordings, the plot's rows get thinner and lose their names.
NAMED_ROWS = 60


def find_speech(model: recurro.Model, path: Path) -> tuple[float, Segments]:
    """The recording's seconds, and its speech. All its frames go through the model in one native call."""
    frames = read_frames(path)
    outputs = model.stream(STATE, context={"input": CONTEXT}).push_many({"input": frames}, FIXED)
    return len(frames) * FRAME_SECONDS, speech_segments(outputs["output"].ravel().tolist())


def write_table(path: Path, found: Mapping[str, tuple[float, Segments]]) -> None:
    with replacing(path) as file:
        table = csv.writer(codecs.getwriter("utf-8")(file))
        table.writerow(["file", "start", "end"])
        for name, (_, segments) in found.items():
            table.writerows((name, f"{start:.3f}", f"{end:.3f}") for start, end in segments)


def write_plot(path: Path, found: Mapping[str, tuple[float, Segments]]) -> None:
    figure = Figure(figsize=(10, 1.2 + 0.25 * min(len(found), NAMED_ROWS)), layout="constrained")
    axes = figure.subplots()
    for row, (seconds, segments) in enumerate(found.values()):
        axes.broken_barh([(0, seconds)], (row - 0.4, 0.8), color="0.88")
        axes.broken_barh([(start, end - start) for start, end in segments], (row - 0.4, 0.8), color="C0")
    if len(found) <= NAMED_ROWS:
        axes.set_yticks(range(len(found)), [name[-40:] for name in found], parse_math=False)
    axes.set(xlabel="seconds", title="Speech", xlim=(0, None))
    axes.invert_yaxis()
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of WAV, FLAC, Ogg or MP3 files, of any rate and channels")
    parser.add_argument("-o", "--output", type=Path, default=Path(), help="for speech.csv and speech.png")
    parser.add_argument("--model", type=Path, help=MODEL_HELP)
    arguments = parser.parse_args()
    if not (paths := audio_files(arguments.folder)):
        parser.error(f"{arguments.folder} is not a folder with audio files")
    try:
        model = recurro.compile(arguments.model or packaged_model())
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (recurro.RecurroError, OSError) as error:
        parser.error(str(error))

    found, failures = {}, []
    for path in track(paths, "Finding speech"):
        name = bytes(path.relative_to(arguments.folder)).decode(errors="backslashreplace")
        try:
            found[name] = find_speech(model, path)
        except AudioError as error:
            failures.append(error)
    write_table(table := arguments.output / "speech.csv", found)
    write_plot(plot := arguments.output / "speech.png", found)
    speech = sum(end - start for _, segments in found.values() for start, end in segments)
    print(f"{speech:.1f} s of speech in {len(found)} recordings: see {table} and {plot}")
    exit_with(failures)


if __name__ == "__main__":
    main()
