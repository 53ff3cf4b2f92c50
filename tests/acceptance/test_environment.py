"""What recurro imports, and what it says when a device or an extra is missing."""

import os
import subprocess
import sys

import pytest

from support.layers import Layer

pytestmark = pytest.mark.plain_compiling

ASK_FOR_CUDA = """
import recurro
try:
    recurro.compile(sys.stdin.buffer.read(), device="cuda")
except recurro.DeviceError as error:
    print(error)
"""


def output_of(script, **environment):
    """Runs a script in a new interpreter, with a model on its standard input."""
    done = subprocess.run(
        [sys.executable, "-c", f"import sys\n{script}"],
        input=Layer().model().SerializeToString(),
        env=os.environ | environment,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_importing_recurro_imports_nothing_heavy():
    imported = output_of("import recurro; print(*sys.modules)").split()
    assert "recurro" in imported
    assert not {"onnx", "ml_dtypes", "torch", "llvmlite"} & set(imported)


def test_without_a_gpu_cuda_is_a_device_error_that_names_the_driver():
    pytest.importorskip("cuda.bindings")
    assert "driver" in output_of(ASK_FOR_CUDA, CUDA_VISIBLE_DEVICES="").lower()


def test_without_the_extra_cuda_is_a_device_error_that_names_the_extra():
    assert "[cuda]" in output_of(f"sys.modules['cuda'] = None{ASK_FOR_CUDA}")
