"""Plain matrix products, by cuBLASLt."""

import ctypes
import functools
import weakref
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from recurro.errors import DeviceError
from recurro.ir.dtype import DType
from recurro.runtime.cuda.commands import WORKSPACE_BYTES

# The values of enumerations in library_types.h, cublas_api.h and cublasLt.h.
_DATA_TYPES = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.I8: 3, DType.I32: 10, DType.BF16: 14}
_COMPUTE_TYPES, _COMPUTE_TF32 = {DType.F32: 68, DType.F64: 70, DType.I32: 72}, 77
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _MIN_ALIGNMENT_A = 1, 3, 5
_REDUCE_IN_COMPUTE_TYPE, _REDUCE_IN_ANY_WAY = 2, 7
_DEEP = 2048


class BlasMatrix(NamedTuple):
    """A stack of row-major matrices, whose address is a multiple of `alignment`.

    If `transposed`, the product takes their transposes.
    """

    dtype: DType
    rows: int
    columns: int
    row_stride: int
    batch_stride: int
    alignment: int
    transposed: bool


class Problem(NamedTuple):
    """result = operand @ weights.T, for each of `batch`. The result is not transposed."""

    batch: int
    operand: BlasMatrix
    weights: BlasMatrix
    result: BlasMatrix
    tf32: bool


class Blas:
    """A handle of cuBLASLt, with the algorithms that it has chosen. Threads may share it."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        except DynamicLibNotFoundError as error:
            raise DeviceError("device 'cuda' needs cuBLAS: pip install 'recurro[cuda]'") from error
        self.handle = c_void_p()
        self.call("Create", byref(self.handle))
        self.matmul = self._library.cublasLtMatmul
        self.matmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
        #: Gives the function that multiplies a `Problem`.
        self.prepared = functools.lru_cache(maxsize=1024)(functools.partial(_Prepared, self))

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise DeviceError(f"cublasLt{name} failed with status {status}")


class _Prepared:
    """The library's description of a problem. It is column-major, so it sees weights @ operand.T."""

    def __init__(self, blas: Blas, problem: Problem) -> None:
        self._blas = blas
        wide = problem.result.dtype.computed_as
        compute = _COMPUTE_TF32 if problem.tf32 else _COMPUTE_TYPES[wide]
        transposes = {
            _TRANSPOSE_A: c_int32(not problem.weights.transposed),
            _TRANSPOSE_B: c_int32(problem.operand.transposed),
        }
        self._description = self._create("MatmulDesc", transposes, compute, _DATA_TYPES[wide])
        matrices = (problem.weights, problem.operand, problem.result, problem.result)
        self._layouts = [
            self._create(
                "MatrixLayout",
                {_BATCH_COUNT: c_int32(problem.batch), _BATCH_STRIDE: c_int64(m.batch_stride)},
                *(_DATA_TYPES[m.dtype], c_uint64(m.columns), c_uint64(m.rows), c_int64(m.row_stride)),
            )
            for m in matrices[:3]
        ]
        wishes: dict[int, Any] = {_MIN_ALIGNMENT_A + n: c_uint32(m.alignment) for n, m in enumerate(matrices)}
        wishes[_MAX_WORKSPACE] = c_uint64(WORKSPACE_BYTES)
        # All ways add in a fixed order. The others keep their sums in the result's type, and need a launch
        # that clears counters, which the library would spend on the shallowest products too.
        depth = problem.operand.rows if problem.operand.transposed else problem.operand.columns
        any_way = problem.result.dtype is wide and depth >= _DEEP
        wishes[_REDUCTION_SCHEMES] = c_uint32(_REDUCE_IN_ANY_WAY if any_way else _REDUCE_IN_COMPUTE_TYPE)
        preference = self._create("MatmulPreference", wishes)
        # A cublasLtMatmulHeuristicResult_t, whose first field is the algorithm.
        self._algorithm, found = (c_uint64 * 12)(), c_int32()
        asked = (blas.handle, self._description, *self._layouts, self._layouts[2], preference)
        blas.call("MatmulAlgoGetHeuristic", *asked, 1, self._algorithm, byref(found))
        if not found.value:
            raise DeviceError(f"cuBLASLt has no algorithm for {problem}")
        scalar: Any = {DType.F64: c_double, DType.I32: c_int32}.get(wide, c_float)
        self._one, self._zero = byref(scalar(1)), byref(scalar(0))

    def __call__(self, addresses: tuple[int, int, int], workspace: int, stream: int) -> None:
        """`addresses` are those of the operand, the weights and the result."""
        (operand, weights, result), (a, b, c), blas = addresses, self._layouts, self._blas
        if status := blas.matmul(
            *(blas.handle, self._description, self._one, weights, a, operand, b),
            *(self._zero, result, c, result, c, self._algorithm, workspace, WORKSPACE_BYTES, stream),
        ):
            raise DeviceError(f"cublasLtMatmul failed with status {status}")

    def _create(self, kind: str, attributes: dict[int, Any], *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._blas.call(f"{kind}Create", byref(handle), *arguments)
        weakref.finalize(self, self._blas.call, f"{kind}Destroy", handle).atexit = False
        for number, value in attributes.items():
            self._blas.call(
                f"{kind}SetAttribute", handle, number, byref(value), c_size_t(ctypes.sizeof(value))
            )
        return handle
