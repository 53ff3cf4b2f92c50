"""The ops into which ONNX Runtime fuses the embeddings and the attention of a model like BERT."""

from typing import Literal

from recurro.errors import ModelError, ShapeError, UnsupportedError
from recurro.ir.dtype import DType
from recurro.ops import array as a
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composite import Outputs, composite
from recurro.ops.composites.elementary import equal
from recurro.ops.composites.network.normalization import layer_norm
from recurro.ops.composites.network.softmax import softmax
from recurro.ops.composites.precision import widen
from recurro.ops.composites.tensors.linear import dot
from recurro.ops.composites.tensors.patterns import positions


@composite("embed_layer_norm", onnx="com.microsoft.EmbedLayerNormalization", method=None)
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    places: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Tensor]:
    """The normalised sum of the embeddings, the count of each row's mask, and the sum itself.

    `mask_index_type` only says whether the count is wanted.
    """
    if words is None or places is None or gamma is None or (segment_ids is None) != (segments is None):
        raise ModelError("expected word and position embeddings, gamma, and both or neither of the segments'")
    if ids.rank != 2:
        raise ShapeError(f"input_ids: expected shape [batch, steps], got {ids.guards.show(ids.shape)}")

    def embedded(table: Tensor, numbers: Tensor, what: str) -> Tensor:
        return widen(a.gather(table, [a.bounded(numbers, 0, table.shape[0] - 1, what)], 0, what))

    total = embedded(words, ids, "input_ids")
    total += embedded(places, positions(ids, 1) if position_ids is None else position_ids, "position_ids")
    if segments is not None and segment_ids is not None:
        total += embedded(segments, segment_ids, "segment_ids")
    ones = a.full(ids.builder, ids.shape, 0, DType.I32) if mask is None else a.cast(equal(mask, 1), DType.I32)
    y = layer_norm(total, gamma, beta, epsilon=epsilon)[0]
    return [a.cast(y, words.dtype), a.reduce("add", ones, [1], keep=False), a.cast(total, words.dtype)]


@composite("packed_attention", onnx="com.microsoft.Attention", method=None)
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    outputs: Outputs,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Tensor]:
    """Self-attention, whose three projections share one matrix. It also gives the keys and values so far."""
    if x.rank != 3:
        raise ShapeError(f"input: expected shape [batch, steps, features], got {x.guards.show(x.shape)}")
    projected = dot(x, weights) if bias is None else dot(x, weights) + widen(bias)
    parts = a.split(projected, qkv_hidden_sizes or 3)
    if len(parts) != 3 or num_heads < 1 or not all(x.guards.equal(y.shape[2] % num_heads, 0) for y in parts):
        raise ModelError(f"expected three projections that each make {num_heads} heads")
    q, k, v = (
        a.move_axis(reshape(y, (*x.shape[:2], num_heads, y.shape[2] // num_heads)), 2, 1) for y in parts
    )
    if past is not None:
        k, v = (
            a.concat([a.squeeze(old, 0), new], 2)
            for old, new in zip(a.split(widen(past), 2, 0), (k, v), strict=True)
        )
    scores = dot(q, a.move_axis(k, 3, 2)) * (scale or x.guards.fix(q.shape[3]) ** -0.5)
    if attention_bias is not None:
        scores += broadcast_to(widen(attention_bias), scores.shape)
    if mask_index is not None:
        scores += a.cast(_masked(mask_index, scores), scores.dtype) * mask_filter_value
    if unidirectional:
        is_later = positions(scores, 3) > positions(scores, 2) + (k.shape[2] - q.shape[2])
        scores = a.where(is_later, float("-inf"), scores)
    y = reshape(a.move_axis(dot(softmax(scores), v), 1, 2), (*x.shape[:2], parts[2].shape[2]))
    return [a.cast(result, x.dtype) for result in ([y, a.stack([k, v], 0)] if outputs > 1 else [y])]


def _masked(mask: Tensor, scores: Tensor) -> Tensor:
    """Gives True for each key that the mask leaves out.

    The mask holds the end of each row, or the ends and then the starts, or a 0 for each key that is left out.
    """
    batch, guards = scores.shape[0], scores.guards
    if mask.rank in (2, 3):
        return broadcast_to(
            a.unsqueeze(mask if mask.rank == 3 else a.unsqueeze(mask, 1), 1) < 1, scores.shape
        )
    if mask.rank != 1 or not any(guards.equal(mask.shape[0], batch * n) for n in (1, 2)):
        raise UnsupportedError(f"mask_index: the form of shape {guards.show(mask.shape)} is not supported")
    bounds = reshape(a.cast(mask, DType.I64), (mask.shape[0], 1, 1, 1))
    late = positions(scores, 3) >= a.narrow(bounds, 0, 0, batch)
    if guards.equal(mask.shape[0], batch):
        return late
    return pointwise("or", late, positions(scores, 3) < a.narrow(bounds, 0, batch, batch))
