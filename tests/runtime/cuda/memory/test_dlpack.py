"""Capsules describe GPU memory rightly, and keep its owner alive for just as long as they are."""

import weakref

import numpy as np
import pytest

import recurro
from recurro.ir.dtype import DType
from recurro.runtime.cuda.memory.dlpack import GpuView, read_capsule, write_capsule


class Owner:
    pass


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_a_capsule_reads_back_as_it_was_written(dtype):
    view = read_capsule(write_capsule(GpuView(3, 1 << 40, dtype, (2, 5)), Owner()))
    assert (view.device, view.address, view.dtype, view.shape) == (3, 1 << 40, dtype, (2, 5))
    assert view.strides in (None, (5 * dtype.itemsize, dtype.itemsize))


def test_another_library_s_capsule_is_read_with_its_strides():
    array = np.zeros((4, 6), np.int16)[1:, ::2]
    assert read_capsule(array.__dlpack__()) == GpuView(0, array.ctypes.data, DType.I16, (3, 3), (12, 4))


def test_a_capsule_keeps_its_owner_until_it_dies():
    owner = Owner()
    alive = weakref.ref(owner)
    capsule = write_capsule(GpuView(0, 256, DType.F32, ()), owner)
    del owner
    assert alive() is not None
    del capsule
    assert alive() is None


def test_a_complex_array_is_an_input_error():
    with pytest.raises(recurro.InputError, match="not supported"):
        read_capsule(np.zeros(2, np.complex64).__dlpack__())
