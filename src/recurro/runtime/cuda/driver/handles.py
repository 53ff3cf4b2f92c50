"""The objects that stand for the driver's kernels, graphs, events, memory and other handles."""

import functools
import weakref
from typing import Any

from cuda.bindings import driver

from recurro.runtime.cuda.commands import Geometry
from recurro.runtime.cuda.driver.calling import DriverContext, call

#: Streams have priority 0 unless they ask for a lower number.
_HIGH_PRIORITY = -1
_CONFIGURATIONS = 256
_FunctionAttribute = driver.CUfunction_attribute


class Owned:
    """A handle of the driver's, which is destroyed with this object."""

    def __init__(self, context: DriverContext, handle: Any, destroy: Any) -> None:
        self.handle = handle
        weakref.finalize(self, context.destroy, destroy, handle).atexit = False


class Recorded:
    """A graph, which a call launches on a stream. Its handles are destroyed by a later `record` or `trim`."""

    __slots__ = ("__weakref__", "ready")
    ready: Any

    def __call__(self, stream: int) -> None:
        call(driver.cuGraphLaunch, self.ready, stream)


class Mark:
    """A place in a stream's work. Its event serves another mark once this one has died."""

    __slots__ = ("__weakref__", "event")

    def __init__(self, event: Any) -> None:
        self.event = event


class Allocation:
    """Memory from the pool, or with no `pointer` from another library, and the streams that have used it.

    `writer` is the stream that wrote it last. `written` passes when that work is done, or is the handle of a
    stream that outlives the block. If it `is_rare`, the pool does not keep its memory for later calls.
    If it `is_borrowed`, its owner may reuse it for other streams' work, and so has to outlive ours.
    """

    __slots__ = (
        "address",
        "home",
        "is_borrowed",
        "is_rare",
        "marks",
        "pointer",
        "size",
        "users",
        "writer",
        "written",
    )

    def __init__(self, size: int, number: int | None, is_rare: bool = False) -> None:
        self.size, self.home, self.writer, self.users = size, number, number, {number}
        self.is_rare, self.is_borrowed, self.address = is_rare, False, 0
        self.pointer: object = None
        self.written: Mark | int | None = None
        #: The ends of the work of the streams that have been struck from `users`.
        self.marks: list[Mark] = []


class Function:
    """A loaded kernel, and the shape of its blocks."""

    def __init__(self, module: Owned, name: str, geometry: Geometry) -> None:
        self._module = module
        self.handle = call(driver.cuModuleGetFunction, module.handle, name.encode())
        self._attributes: list[Any] = []
        if geometry.shared_bytes:
            limit = _FunctionAttribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self.handle, limit, geometry.shared_bytes)
        if geometry.cluster > 1:
            beyond_eight = _FunctionAttribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            call(driver.cuFuncSetAttribute, self.handle, beyond_eight, 1)
            size = self._add_attribute("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = geometry.cluster, 1, 1
        if geometry.cooperative:
            self._add_attribute("COOPERATIVE").cooperative = 1
        if geometry.urgent:
            self._add_attribute("PRIORITY").priority = _HIGH_PRIORITY
        if geometry.early:
            self._add_attribute(
                "PROGRAMMATIC_STREAM_SERIALIZATION"
            ).programmaticStreamSerializationAllowed = 1
        #: Gives the driver's description of a launch, from its blocks and its stream.
        self.configuration = functools.lru_cache(_CONFIGURATIONS)(
            functools.partial(_configuration, geometry, self._attributes)
        )

    def _add_attribute(self, name: str) -> Any:
        attribute = driver.CUlaunchAttribute()
        attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        self._attributes.append(attribute)
        return attribute.value


def _configuration(geometry: Geometry, attributes: list[Any], blocks: int, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
    config.sharedMemBytes, config.hStream = geometry.shared_bytes, stream
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
