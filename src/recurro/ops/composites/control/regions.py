"""The ops with subgraphs other than Loop: If, and the forms of Scan."""

from collections.abc import Sequence

from recurro.errors import ModelError, NeedsDataError, ShapeError
from recurro.ir.dtype import DType
from recurro.ir.guards import UndecidedError
from recurro.ops import array as a
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.control import branch, scan
from recurro.ops.items import Item, Subgraph, TensorList
from recurro.ops.loops.lists import committed, stored_list
from recurro.ops.loops.varying import VaryingAxis, extents_of, padded, unpadded, varying_axes
from recurro.ops.measuring import can_measure, may_retry, measure

_DEPENDS_ON_PATH = "a sequence or an optional depends on the path that the data takes"


@composite("if", onnx="If", method=None)
def if_then_else(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Item]:
    if len(then_branch.graph.outputs) != len(else_branch.graph.outputs):
        raise ModelError("its branches have different numbers of outputs")
    condition = as_scalar(condition, DType.BOOL, "the condition")
    known = condition.builder.resolve(condition)
    if known is not None:
        return (then_branch if known else else_branch)()
    try:
        return _branch(condition, then_branch, else_branch)
    except ShapeError as error:
        # The arms disagree, or one does not suit these inputs; that is a fault only if it is taken.
        raise NeedsDataError(f"its shapes depend on a condition that the data decides: {error}") from None


@composite("scan", onnx="Scan", method=None)
def scan_axes(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[bool, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[bool, ...] = (),
) -> list[Tensor]:
    """ONNX's Scan. The operands are the first carries, then the sequences. A direction is true for
    backward.
    """
    carries, sequences = _carries_and_sequences(operands, num_scan_inputs, body)
    yields = len(body.graph.outputs) - len(carries)
    axes = _one_each(scan_input_axes, len(sequences), "scan_input_axes")
    backward = _one_each(scan_input_directions, len(sequences), "scan_input_directions")
    sequences = [a.move_axis(x, axis, 0) for x, axis in zip(sequences, axes, strict=True)]
    # The scan goes the first sequence's way, and whatever goes the other way is flipped.
    reverse = bool(backward[0])
    sequences = [x if way == reverse else a.flip(x, 0) for x, way in zip(sequences, backward, strict=True)]
    finals, stacks = _scan_region(body, carries, sequences, reverse)
    axes = _one_each(scan_output_axes, yields, "scan_output_axes")
    backward = _one_each(scan_output_directions, yields, "scan_output_directions")
    stacks = [y if way == reverse else a.flip(y, 0) for y, way in zip(stacks, backward, strict=True)]
    return [*finals, *(a.move_axis(y, 0, axis) for y, axis in zip(stacks, axes, strict=True))]


@composite("batched_scan", onnx="Scan", before=9)
def batched_scan(
    sequence_lens: Tensor | None = None,
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: tuple[bool, ...] = (),
) -> list[Tensor]:
    """Scan as opset 8 has it, which scans the second axis separately for each entry of the first."""
    carries, sequences = _carries_and_sequences(operands, num_scan_inputs, body)
    backward = _one_each(directions, len(sequences), "directions")
    if sequences[0].rank < 2:
        raise ShapeError("a sequence needs a batch axis and a time axis")
    builder, (batch, steps) = sequences[0].builder, sequences[0].shape[:2]
    whole = builder.constant(steps, DType.I64)
    lengths = [] if sequence_lens is None else [a.bounded(sequence_lens, 0, steps, "sequence_lens")]

    def one_row(_: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        length = row.pop() if lengths else whole
        mirrored = length - 1 - a.iota(builder, steps)
        ordered = [
            a.gather(x, [mirrored], 0, "sequence_lens") if way else x
            for x, way in zip(row[len(carries) :], backward, strict=True)
        ]
        finals, stacks = _scan_region(body, row[: len(carries)], ordered, False, length if lengths else None)
        return [], [*finals, *stacks]

    return scan(builder, one_row, [], [*operands, *lengths], batch)[1]


@composite("masked_scan", method=None)
def masked_scan(
    lengths: Tensor | None = None, *operands: Tensor, body: Subgraph, sequences: int, reverse: bool = False
) -> list[Tensor]:
    """The Graph API's scan. The operands are the first carries, then that many sequences."""
    carries, xs = _carries_and_sequences(operands, sequences, body)
    if not all(x.rank for x in xs):
        raise ShapeError("xs: expected a first axis to scan along, got a scalar")
    if lengths is None:
        finals, stacks = _scan_region(body, carries, xs, reverse)
        return [*finals, *stacks]
    if not lengths.dtype.is_integer:
        raise ModelError(f"lengths: expected integers, got dtype {lengths.dtype}")
    guards = lengths.guards
    checked = a.bounded(lengths, 0, xs[0].shape[0], "lengths")
    finals, stacks = _scan_region(body, carries, xs, reverse, checked)
    for shape in (*(x.shape for x in finals), *(y.shape[1:] for y in stacks)):
        if not guards.same_shape(shape[: lengths.rank], lengths.shape):
            shapes = f"{guards.show(lengths.shape)}, which does not lead shape {guards.show(shape)}"
            raise ShapeError(f"lengths: expected the first dims of every carry and y_t, got {shapes}")
    return [*finals, *stacks]


@composite("assuming", method=None)
def assuming(x: Tensor, condition: Tensor, *, expected: bool, what: str) -> Tensor:
    """Gives `x` in a call in which `condition` is as `expected`. Any other call fails, and names `what`."""
    flag = a.bounded(as_scalar(condition, DType.BOOL, "the condition"), int(expected), int(expected), what)
    return a.where(flag >= 0, x, 0)


def as_scalar(x: Item, dtype: DType, what: str) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype is not dtype or not x.guards.equal(x.type.size, 1):
        got = f"{x.dtype}{x.guards.show(x.shape)}" if isinstance(x, Tensor) else "no tensor"
        raise ModelError(f"{what}: expected one {dtype}, got {got}")
    return reshape(x, ())


def as_tensor(item: Item) -> Tensor:
    """Checks that a result of a region which the data steers is a tensor, and gives it."""
    if not isinstance(item, Tensor):
        raise NeedsDataError(_DEPENDS_ON_PATH)
    return item


def tensors(items: Sequence[Item]) -> list[Tensor]:
    return list(map(as_tensor, items))


def _branch(condition: Tensor, *arms: Subgraph) -> list[Item]:
    """Builds the arms as they are, and if that fails, again with room for the sizes that they measure."""
    builder = condition.builder
    try:
        return _joined(condition, arms, [()] * len(arms[0].graph.outputs))
    except (NeedsDataError, ShapeError, UndecidedError):
        if not (can_measure(builder) and may_retry(builder)):
            raise
        extents = []
        for arm in arms:
            with builder.region(hoists=False):
                extents.append([extents_of(x) if isinstance(x, Tensor) else [] for x in arm()])
        axes = [varying_axes(builder, *pair) for pair in zip(*extents, strict=True)]
        if not any(axes):
            raise
        return _joined(condition, arms, axes)


def _joined(
    condition: Tensor, arms: Sequence[Subgraph], axes: Sequence[tuple[VaryingAxis, ...]]
) -> list[Item]:
    """A tensor leaves an arm padded along its `axes`, and each part of a sequence as its store and length."""
    results: list[list[Item]] = []

    def parts_of(x: Item, own: tuple[VaryingAxis, ...], arm: Subgraph) -> list[Tensor]:
        if isinstance(x, TensorList):
            return [
                y for z in x.parts for y in (committed(z), condition.builder.constant(z.length, DType.I64))
            ]
        return padded(as_tensor(x), own, arm)

    def run(arm: Subgraph) -> list[Tensor]:
        results.append(items := arm())
        if list(map(_form_of, items)) != list(map(_form_of, results[0])):
            raise NeedsDataError(_DEPENDS_ON_PATH)
        return [part for x, own in zip(items, axes, strict=True) for part in parts_of(x, own, arm)]

    parts, items = iter(branch(condition, lambda: run(arms[0]), lambda: run(arms[1]))), list[Item]()

    def list_of(x: TensorList, y: TensorList) -> TensorList:
        store, count = next(parts), next(parts)
        return stored_list(store, x.length if x.length == y.length else measure(count, 0, store.shape[0]))

    for own, x, y in zip(axes, *results, strict=True):
        is_list = isinstance(x, TensorList)
        items.append(x.with_parts(*map(list_of, x.parts, y.parts)) if is_list else unpadded(parts, own, arms))
    return items


def _form_of(x: Item) -> tuple[bool, int | None]:
    return (True, x.uneven_axis) if isinstance(x, TensorList) else (False, None)


def _scan_region(
    body: Subgraph,
    carries: list[Tensor],
    sequences: list[Tensor],
    reverse: bool,
    length: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = tensors(body(*state, *current))
        return results[: len(state)], results[len(state) :]

    first = sequences[0]
    return scan(first.builder, step, carries, sequences, first.shape[0], reverse=(reverse,), lengths=length)


def _carries_and_sequences(
    operands: Sequence[Tensor], count: int, body: Subgraph
) -> tuple[list[Tensor], list[Tensor]]:
    if not 1 <= count <= len(operands):
        raise ModelError(f"num_scan_inputs: expected from 1 to {len(operands)}, got {count}")
    if len(body.graph.outputs) < len(operands) - count:
        raise ModelError(f"its body has fewer outputs than the {len(operands) - count} states")
    return list(operands[:-count]), list(operands[-count:])


def _one_each(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"{name}: expected {count} values, got {len(values)}")
    return values or [0] * count
