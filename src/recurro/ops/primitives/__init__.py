"""The ops that engines implement. Importing this package registers them all."""

from recurro.ops.primitives.chunked import ChunkScan, Inverse
from recurro.ops.primitives.contractions import Conv, ConvGradient, Matmul
from recurro.ops.primitives.control import Chunks, If, Scan, Sized, While
from recurro.ops.primitives.gradients import CustomGradient, Differential
from recurro.ops.primitives.indexing import Gather, Scatter, Sort
from recurro.ops.primitives.pointwise import Bounded, Cast, Pointwise
from recurro.ops.primitives.random import Philox
from recurro.ops.primitives.reductions import ArgReduce, Reduce
from recurro.ops.primitives.sources import Constant, Dims, Iota
from recurro.ops.primitives.spec import PRIMITIVES, Primitive, primitive_of
from recurro.ops.primitives.views import Broadcast, Concat, Pad, Reshape, Slice, Transpose, Window

__all__ = [
    "PRIMITIVES",
    "ArgReduce",
    "Bounded",
    "Broadcast",
    "Cast",
    "ChunkScan",
    "Chunks",
    "Concat",
    "Constant",
    "Conv",
    "ConvGradient",
    "CustomGradient",
    "Differential",
    "Dims",
    "Gather",
    "If",
    "Inverse",
    "Iota",
    "Matmul",
    "Pad",
    "Philox",
    "Pointwise",
    "Primitive",
    "Reduce",
    "Reshape",
    "Scan",
    "Scatter",
    "Sized",
    "Slice",
    "Sort",
    "Transpose",
    "While",
    "Window",
    "primitive_of",
]
