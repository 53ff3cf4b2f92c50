"""The record in which kernels leave the first fault that they find."""

from collections.abc import Sequence

import numpy as np

from recurro.errors import DeviceError, out_of_range
from recurro.runtime.cuda.driver.device import Device

_TIMED_OUT = -1


class FaultRecord:
    """`Fault` of faults.cuh. It lies in the host's memory, so looking at it costs no transfer and no wait."""

    def __init__(self, device: Device, checks: Sequence[str]) -> None:
        self._checks = checks
        self._fields = device.pinned(5 * 8).view(np.int64)
        self._fields[:] = 0
        self.address: int = self._fields.ctypes.data

    def raise_any(self) -> None:
        """Raises the fault, if there is one, and forgets it."""
        if self._fields[1]:
            _, cause, value, low, high = self._fields.tolist()
            self._fields[1] = 0
            self._fields[0] = 0
            if cause == _TIMED_OUT:
                raise DeviceError("a block of a recurrent kernel waited too long for the others")
            raise out_of_range(self._checks[cause - 1], value, low, high)
