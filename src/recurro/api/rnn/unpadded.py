"""Lays the real steps of a padded batch end to end, as a packed scan takes them, and pads results again."""

import functools

import numpy as np

from recurro.api.rnn.memory import CallMemory, StridedArray
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value, add_node
from recurro.ir.source import Source, TensorInfo

#: The most of a batch that may be real steps.
_REAL_SHARE = 0.7
#: On a CPU and on a GPU: the fewest weights, and multiply-adds on padding, that pay for the copies.
_LEAST_WEIGHTS, _LEAST_SAVED = (1 << 11, 1 << 16), (1 << 26, 1 << 35)


def pays(lengths: Array, steps: int, weights: int, trains: bool, on_gpu: bool) -> bool:
    """Whether a layer with so many weights should leave out the padding. A packed scan has no empty row."""
    real, whole = int(lengths.sum()), steps * len(lengths)
    saved = (whole - real) * weights * (3 if trains else 1)
    is_large = weights >= _LEAST_WEIGHTS[on_gpu] and saved >= _LEAST_SAVED[on_gpu]
    return is_large and real <= _REAL_SHARE * whole and bool(lengths.all())


class Unpadded:
    """The arrangement of one call's rows, of which the longest lies last. They have `count` entries in all.

    `tables` are the last two inputs of a packed layer.
    """

    def __init__(self, memory: CallMemory, lengths: Array, steps: int) -> None:
        order, batch = lengths.argsort(kind="stable"), len(lengths)
        starts, ends = np.empty_like(lengths), lengths[order].cumsum()
        starts[order] = ends - lengths[order]
        self._memory, self.count = memory, int(ends[-1])
        self._rows, entries = order.repeat(lengths[order]), np.arange(self.count)
        self._times = entries - starts[self._rows]
        parts = [np.stack([starts, lengths]), entries[: lengths[order[-1]]]]
        if memory.gpu is not None:
            places, found = self._times * batch + self._rows, np.full(steps * batch, -1)
            found[places] = entries
            parts += [places[:, None], found.reshape(steps, batch)]
        whole = memory.copy_of("lengths", np.concatenate([x.ravel() for x in parts]).view(np.uint8))
        offsets = np.cumsum([0, *(x.nbytes for x in parts[:-1])]).tolist()
        tables = memory.parts(whole.array, offsets, [TensorType(DType.I64, x.shape) for x in parts])
        self.tables, self._indexes = tables[:2], tables[2:]

    def room_for(self, padded: StridedArray) -> StridedArray:
        """An output that is yet to be made, for the entries of `padded`."""
        return StridedArray(padded.what, None, padded.dtype, (self.count, 1, padded.shape[2]))

    def gathered(self, padded: StridedArray) -> StridedArray:
        """The entries [N, 1, size] of a sequence [T, B, size]."""
        room = self.room_for(padded)
        if self._memory.gpu is None:
            return room._replace(array=np.ascontiguousarray(padded.array[self._times, self._rows])[:, None])
        return room._replace(array=self._take(padded, self._indexes[0], room))

    def spread(self, entries: object, padded: StridedArray) -> object:
        """Fills the output `padded` with the entries and with zeros, and gives its array."""
        if not isinstance(entries, np.ndarray):
            return self._take(self.room_for(padded)._replace(array=entries), self._indexes[1], padded)
        if (array := padded.array) is None:
            array = np.zeros(padded.shape, padded.dtype.numpy)
        else:
            array[...] = 0
        array[self._times, self._rows] = entries[:, 0]
        return array

    def _take(self, source: StridedArray, index: StridedArray, target: StridedArray) -> object:
        inputs = [self.tables[0]._replace(shape=()), source, index]
        shapes, strides = tuple([x.shape for x in inputs]), tuple([x.strides for x in (*inputs, target)])
        job = _taker(self._memory.gpu, source.dtype, source.shape[2]).job("inference", shapes, strides)
        return self._memory.run(job, inputs, [target], None)[0]


@functools.cache
def _taker(gpu: int, dtype: DType, size: int) -> Trainable:
    """The program that takes a sequence's vectors by their flat numbers, and gives zeros for -1.

    Its first input is not read. The sizes of a first input would each get code of their own.
    """
    infos = (
        TensorInfo("unread", DType.I64.numpy, ()),
        TensorInfo("source", dtype.numpy, ("a", "b", size)),
        TensorInfo("index", DType.I64.numpy, ("c", "d")),
    )
    _, source, index = inputs = tuple(Value() for _ in infos)
    add = functools.partial(add_node, nodes := list[Node]())
    none, zero = (add("constant", value=np.zeros((), x.numpy)) for x in (DType.I64, dtype))
    is_real = add("unsqueeze", add("greater_or_equal", index, none), add("constant", value=np.array([2])))
    taken = add("where", is_real, add("gather", add("flatten", source, axis=2), index), zero)
    result = TensorInfo("taken", dtype.numpy, ("c", "d", size))
    store = CodeStore(Options(f"cuda:{gpu}"), f"take {dtype} {size}")
    return Trainable(
        Source(IRGraph(inputs, tuple(nodes), (taken,)), infos, (result,)), Differentiation(()), store
    )
