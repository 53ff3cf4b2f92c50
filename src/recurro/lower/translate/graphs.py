"""Translates a graph of primitives, node by node, into views and the kernels that store some of them."""

import functools
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol, total
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.lower import views
from recurro.lower.kernels import Map, Store
from recurro.lower.offsets import Index, nominal, step_along
from recurro.lower.scalar import (
    Apply,
    Check,
    Convert,
    Fold,
    Let,
    Load,
    Number,
    Position,
    Scalar,
    choose,
    walk,
)
from recurro.lower.translate.block import Block, axes_of, bound_index
from recurro.lower.translate.inverse import inverse
from recurro.lower.translate.loops.chunk_scans import chunk_scan
from recurro.lower.translate.loops.chunks import chunks
from recurro.lower.translate.loops.in_place import replaced_operand, with_updates_last
from recurro.lower.translate.loops.regions import branch, while_loop
from recurro.lower.translate.loops.result_order import place_for
from recurro.lower.translate.loops.scans import scan
from recurro.lower.translate.products.convolutions import conv, conv_gradient
from recurro.lower.translate.products.integers import stored_as_bytes
from recurro.lower.translate.products.matmul import matmul
from recurro.lower.translate.products.winograd import winograd
from recurro.lower.translate.sorting import sort_graph
from recurro.lower.views import Region, View, derived, filled
from recurro.ops import primitives as p
from recurro.ops.primitives.pointwise import GRADIENT_MARKS
from recurro.ops.primitives.reductions import identity
from recurro.ops.primitives.views import replaced

#: A longer chain of views is stored, which bounds the depth of expressions.
_MAX_DEPTH = 32
#: A product with a concatenation of up to this many parts is a sum of products.
_MAX_PARTS = 4
#: A value is computed again if it has this many elements, this many times those that it loads, and at most
#: this many scalars in all its uses.
_LARGE, _SPREAD, _MAX_REPEATED = 1 << 20, 8, 24


def translate(
    graph: IRGraph, block: Block, inputs: Sequence[View], homes: Mapping[Value, Region] | None = None
) -> list[View]:
    """Gives the views of the graph's outputs, and adds the steps that they rest on to `block`.

    `homes` has the places of the values that are written in chunks, or updated in place.
    """
    known = dict(zip(graph.inputs, inputs, strict=True))
    uses = Counter(graph.outputs)
    uses.update(value for node in graph.nodes for value in dict.fromkeys(node.operands))
    around = block.sources
    nodes = with_updates_last(graph.nodes, homes) if homes else graph.nodes
    for number, node in enumerate(nodes):
        block.sources = node.sources or around
        places = {n: homes[y] for n, y in enumerate(node.outputs) if y in homes} if homes else {}
        operands = [known[value] for value in node.operands]
        if node.op == p.ChunkScan.name:
            users = graph.users()
            places = {n: place_for(block, y, users) for n, y in enumerate(node.outputs)} | places
        elif places and node.op != p.Chunks.name:
            later = IRGraph((), tuple(nodes[number + 1 :]), graph.outputs).used()
            later.update([part for value in later for part in _parts(value)])
            operands = _before_update(block, node, places, known, later)
        for value, view in zip(
            node.outputs, _results(block, node, operands, known, uses, places), strict=True
        ):
            view = replace(view, sources=view.sources | node.sources)
            is_shared = view.computes and uses[value] > 1 and not _is_cheaper_again(block, view, uses[value])
            if view.size == 0 or view.depth > _MAX_DEPTH or is_shared:
                view = (view.size != 0 and stored_as_bytes(block, view)) or block.stored(view)
            known[value] = view
    block.sources = around
    return [known[value] for value in graph.outputs]


def _is_cheaper_again(block: Block, view: View, uses: int) -> bool:
    """Tells whether a large value is made from far smaller ones, with so little work that each of its users
    had better compute it than load it."""
    if _is_light(block, view):
        return True
    if (size := nominal(view.size)) < _LARGE:
        return False
    scalars = walk([view.at(block.index(view.shape))])
    loaded = sum(nominal(x.buffer.size) for x in scalars if isinstance(x, Load))
    return loaded * _SPREAD <= size and len(scalars) * uses <= _MAX_REPEATED


def _is_light(block: Block, view: View) -> bool:
    """Tells whether a value of a GPU's block only widens or masks one load, and so is not worth its room."""
    if block.live_steps is None or not block.options.blocks:
        return False
    scalars = walk([view.at(block.index(view.shape))])
    loads = [x.buffer.dtype for x in scalars if isinstance(x, Load) and x.buffer.dtype is not DType.BOOL]
    is_plain = all(x.function == "select" for x in scalars if isinstance(x, Apply))
    return is_plain and len(loads) == 1 and loads[0].itemsize <= view.dtype.itemsize


def _before_update(
    block: Block, node: Node, homes: Mapping[int, Region], known: dict[Value, View], later: Container[Value]
) -> list[View]:
    """Gives the operands of a node that writes to `homes`.

    Any view that reads those places, and that the node or a `later` one needs, is stored first.
    """
    buffers = {region.buffer for region in homes.values()}
    own = {replaced_operand(node, n): region.view for n, region in homes.items()}
    read = {value for n, value in enumerate(node.operands) if n not in own}
    for value, view in known.items():
        if (value in later or value in read) and view.size != 0:
            scalars = walk([view.at(block.index(view.shape))])
            if any(isinstance(x, Load) and x.buffer in buffers for x in scalars):
                known[value] = block.stored(view)
    return [own.get(n) or known[value] for n, value in enumerate(node.operands)]


def _results(
    block: Block,
    node: Node,
    operands: Sequence[View],
    known: Mapping[Value, View],
    uses: Counter[Value],
    homes: Mapping[int, Region],
) -> list[View]:
    op = p.primitive_of(node)
    bodies = [functools.partial(translate, region) for region in node.regions]
    types = [TensorType(value.dtype, value.shape) for value in node.outputs]
    match op:
        case p.Scan():
            return scan(block, op, bodies[0], operands, node.regions[0], homes)
        case p.Chunks():
            rows = node.regions[0].inputs[op.carries].shape[0]
            places = [homes.get(n) or Region.scratch(y.dtype, y.shape) for n, y in enumerate(types)]
            assert all(n in homes for n in op.split_results(range(len(types)))[2])
            return chunks(block, op, bodies, rows, operands, places[op.carries :])
        case p.ChunkScan():
            return chunk_scan(block, node, bodies[0], operands, homes)
        case p.While():
            return while_loop(block, op, bodies[0], operands, node.regions[0], homes)
        case p.If() | p.Sized():
            return branch(block, node, bodies, operands, homes, uses)
        case p.CustomGradient(count):
            return list(operands[:count])
    if types[0].size == 0:
        return [filled(types[0].shape, 0, types[0].dtype)]
    if isinstance(op, p.Scatter):
        return [_scatter(block, op, operands, homes.get(0))]
    if isinstance(op, p.Matmul):
        left = node.operands[0]
        parts = [known[part] for part in _parts(left)] if uses[left] == 1 else []
        return [matmul(block, parts or operands[:1], operands[1], types[0])]
    return [_result(block, op, operands, types[0])]


def _parts(value: Value) -> Sequence[Value]:
    """Gives the operands of `value` if it is a short concatenation along its last axis."""
    node = value.producer
    if node is None or node.op != p.Concat.name or node.attributes["axis"] != len(value.shape) - 1:
        return ()
    return node.operands if len(node.operands) <= _MAX_PARTS else ()


def _result(block: Block, op: p.Primitive, operands: Sequence[View], result: TensorType) -> View:
    dtype, shape = result.dtype, result.shape
    match op:
        case p.Constant(value):
            return views.constant(value)
        case p.Dims():
            return _dims(block, op)
        case p.Iota():
            return View(dtype, shape, lambda i: Position(i[0]))
        case p.Pointwise(function) if function in GRADIENT_MARKS:
            return operands[0]
        case p.Pointwise(function):
            return derived(dtype, shape, functools.partial(_apply, function, operands), operands)
        case p.Philox():
            return derived(dtype, shape, functools.partial(_philox, op, operands), operands)
        case p.Concat(axis):
            return _concat(block, operands, axis, result)
        case p.Conv():
            fewer = winograd(block, op, operands[0], operands[1], result) if block.options.winograd else None
            return fewer or conv(block, op, operands[0], operands[1], result)
        case p.ConvGradient():
            return conv_gradient(block, op, operands[0], operands[1], result)
        case p.Gather(axis):
            return _gather(block, operands[0], operands[1:], axis, result)
    (x,) = operands
    match op:
        case p.Cast():
            return derived(dtype, shape, lambda i: Convert(x.at(i), dtype), [x])
        case p.Bounded(low, high, what):
            return block.stored(derived(dtype, shape, lambda i: Check(x.at(i), low, high, what), [x]))
        case p.Inverse():
            return inverse(block, x)
        case p.Reshape():
            return views.reshaped(x, shape)
        case p.Transpose(order):
            return views.transposed(x, order)
        case p.Slice():
            return views.sliced(x, op)
        case p.Broadcast():
            return views.broadcast(x if _is_light(block, x) else block.settled(x), shape)
        case p.Window():
            return views.windows(block.settled(x), op, shape)
        case p.Pad():
            return (
                views.padded(block.settled(x), op, shape) if x.size != 0 else filled(shape, op.value, dtype)
            )
        case p.Reduce(function, axes):
            return _reduce(block, function, x, axes)
        case p.ArgReduce(function, axis):
            return _arg_reduce(block, function, block.settled(x), axis)
    assert isinstance(op, p.Sort)
    return translate(sort_graph(TensorType(x.dtype, x.shape), op.descending), block, [x])[0]


def _apply(function: str, operands: Sequence[View], index: Index) -> Scalar:
    values = {x: x.at(index) for x in dict.fromkeys(operands)}
    return Apply(function, tuple(values[x] for x in operands))


def _philox(op: p.Philox, operands: Sequence[View], index: Index) -> Scalar:
    def apply(function: str, a: Scalar, b: Scalar) -> Scalar:
        return Apply(function, (a, b))

    return op.written_in(apply, lambda n: views.number(n, DType.U64), *(x.at(index) for x in operands))


def _dims(block: Block, op: p.Dims) -> View:
    values = [Position(n) if op.dtype is DType.I64 else Convert(Position(n), op.dtype) for n in op.values]
    if len(set(values)) == 1:
        return View(op.dtype, op.shape, lambda _: values[0])
    region = Region.scratch(op.dtype, op.shape)
    stores = tuple(Store(region.buffer, offset, value) for offset, value in enumerate(values))
    block.steps.append(Map((), stores, block.sources))
    return region.view


def _concat(block: Block, parts: Sequence[View], axis: int, result: TensorType) -> View:
    model = max(parts, key=lambda part: nominal(part.size))
    region, start = block.scratch(result, block.layout(model)), total(())
    for part in parts:
        block.fill(region.part(replaced((0,) * len(part.shape), axis, start), part.shape), part)
        start += part.shape[axis]
    is_shift = axis == 0 and len(parts) == 2 and any(part.shape[0] == 1 for part in parts)
    return replace(region.view, unjoined=_unjoined(parts[0], parts[1], result)) if is_shift else region.view


def _unjoined(first: View, second: View, result: TensorType) -> View:
    def at(i: Index) -> Scalar:
        inside, outside = (
            part.at((0 if part.shape[0] == 1 else i[0] - start, *i[1:]))
            for part, start in ((first, 0), (second, first.shape[0]))
        )
        return choose([first.shape[0] - 1 - i[0]], inside, outside)

    return derived(result.dtype, result.shape, at, [first, second])


def _chosen(
    block: Block, x: View, indices: Sequence[View], axis: int, at: Index
) -> tuple[Index, tuple[tuple[Symbol, Scalar], ...]]:
    """Gives the index in `x` that element `at` of a gather comes from, and the values of that index's
    symbols.
    """
    end = axis + len(indices[0].shape)
    place: list[Dim] = []
    bindings = []
    for size, index in zip(x.shape[axis:], indices, strict=False):
        match index.at(at[axis:end]):
            case Number(value):
                place.append(int(value))
            case Position(position):
                place.append(position)
            case scalar:
                bindings.append((block.axis(size, "g"), scalar))
                place.append(bindings[-1][0].dim)
    return (*at[:axis], *place, *at[end:]), tuple(bindings)


def _gather(block: Block, x: View, indices: Sequence[View], axis: int, result: TensorType) -> View:
    table = block.settled(x) if nominal(result.size) > nominal(x.size) else x

    def at(i: Index) -> Scalar:
        place, bindings = _chosen(block, table, indices, axis, i)
        return functools.reduce(
            lambda body, binding: Let(binding[0], binding[1], body), bindings, table.at(place)
        )

    return derived(result.dtype, result.shape, at, [table, *indices])


def _scatter(block: Block, op: p.Scatter, operands: Sequence[View], region: Region | None) -> View:
    """Adds a scatter's kernel. If `region` is given, it already holds the first operand, which nothing else
    reads.
    """
    x, updates, *indices = operands
    if region is None:
        region = block.scratch(x, block.layout(x))
        block.fill(region, x)
    if updates.size != 0:
        index = block.index(updates.shape)
        place, bindings = _chosen(block, x, indices, op.axis, index)
        value = updates.at(index)
        if op.combine != "set":
            value = Apply(op.combine, (region.view.at(place), value))
        store = Store(region.buffer, region.offset(place), value, bindings)
        sources = block.sources.union(updates.sources, *(i.sources for i in indices))
        block.steps.append(Map(axes_of(index), (store,), sources, ordered=True))
    return region.view


def _reduce(block: Block, function: str, x: View, axes: Sequence[int]) -> View:
    shape = tuple(1 if n in axes else size for n, size in enumerate(x.shape))
    if x.size == 0:
        return filled(shape, identity(function, x.dtype), x.dtype)
    over = dict(zip(axes, bound_index("f", tuple(x.shape[n] for n in axes)), strict=True))

    def at(i: Index) -> Scalar:
        body = x.at(tuple(over.get(n, position) for n, position in enumerate(i)))
        offsets = [load.offset for load in walk([body]) if isinstance(load, Load)]
        order = sorted(axes_of(over.values()), key=lambda a: -sum(abs(step_along(o, a)) for o in offsets))
        return Fold(function, tuple(order), body) if order else body

    return block.stored(derived(x.dtype, shape, at, [x]))


def _arg_reduce(block: Block, function: str, x: View, axis: int) -> View:
    best = _reduce(block, function, x, [axis])

    def candidate(i: Index) -> Scalar:
        value = x.at(i)
        is_nan = Apply("not", (Apply("eq", (value, value)),))
        wins = Apply("or", (Apply("eq", (value, best.at(replaced(i, axis, 0)))), is_nan))
        return Apply("select", (wins, Position(i[axis]), Position(x.shape[axis])))

    return _reduce(block, "min", derived(DType.I64, x.shape, candidate, [x]), [axis])
