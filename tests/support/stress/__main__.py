"""Runs many trials of one kind, prints each finding with its seed, and counts the outcomes."""

import argparse
import collections
import functools
import os
import time

os.environ.update(ORT_DISABLE_TELEMETRY="1", RECURRO_CACHE=os.devnull, OPENBLAS_NUM_THREADS="1")

from support.stress import campaign, differential, interrupts, kernel_families, mutants, repeats, windows

TRIALS = {
    "models": mutants.model_trial,
    "plans": mutants.plan_trial,
    "graphs": mutants.graph_trial,
    "texts": mutants.text_trial,
    "cpu": functools.partial(differential.trial, "cpu"),
    "cuda": functools.partial(differential.trial, "cuda"),
    "cpu-kernels": functools.partial(kernel_families.trial, "cpu"),
    "cuda-kernels": functools.partial(kernel_families.trial, "cuda"),
    "interrupts": functools.partial(interrupts.trial, "cpu"),
    "cuda-interrupts": functools.partial(interrupts.trial, "cuda"),
    "repeats": repeats.trial,
    "cpu-windows": functools.partial(windows.trial, "cpu"),
    "cuda-windows": functools.partial(windows.trial, "cuda"),
}
#: These need torch, and have the device to run on.
TORCH_TRIALS = {"replace": "cpu", "cuda-replace": "cuda"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=[*TRIALS, *TORCH_TRIALS], help="see CONTRIBUTING.md")
parser.add_argument("count", type=int)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
parser.add_argument("--here", action="store_true", help="in this process and with no limits, for a debugger")
arguments = parser.parse_args()

if arguments.kind in TORCH_TRIALS:
    # Here and not in a child, whose limit on memory is too tight to load torch.
    from support.stress import replaced_layers

    TRIALS[arguments.kind] = functools.partial(replaced_layers.trial, TORCH_TRIALS[arguments.kind])
trial, seeds = TRIALS[arguments.kind], range(arguments.first, arguments.first + arguments.count)
counts, deadline = collections.Counter(), time.monotonic() + arguments.seconds
here = ((seed, trial(seed) or campaign.RAN) for seed in seeds)
# The GPU's driver reserves far more addresses than the limit.
limited = campaign.outcomes(trial, seeds, limit_memory=not arguments.kind.startswith("cuda"))
for seed, outcome in here if arguments.here else limited:
    counts[outcome.split()[0]] += 1
    if outcome.startswith("FAULT"):
        print(seed, outcome, flush=True)
    if time.monotonic() > deadline:
        break
print(f"{arguments.kind} {seeds.start} to {seeds.start + counts.total()}: {dict(counts)}")
raise SystemExit(bool(counts["FAULT"]))
