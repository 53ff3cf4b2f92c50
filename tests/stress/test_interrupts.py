"""Real signals leave streams and pools whole. `make stress` tries many more seeds."""

import subprocess
import sys

from support.pages import ROOT


def test_random_interrupts_tear_no_stream_and_no_pool():
    # In a new interpreter, since a refused torch.compile leaves Dynamo's frame hook in this one. Under that a
    # signal can come as a finished call returns, before the trial has counted it.
    command = [sys.executable, "-m", "support.stress", "interrupts", "4"]
    done = subprocess.run(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True, check=False)
    assert (done.stdout, done.returncode) == ("interrupts 0 to 4: {'ran': 4}\n", 0)
