"""The triangular filters that turn a spectrum into a mel spectrum."""

from recurro.errors import ShapeError
from recurro.ir.dtype import DType
from recurro.ops.array import cast, iota, narrow, unsqueeze, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import OWN_DTYPE, composite
from recurro.ops.composites.elementary import equal, expm1, floor, log1p


@composite("mel_weight_matrix", onnx="MelWeightMatrix", method=OWN_DTYPE)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: DType = DType.F32,
) -> Tensor:
    """The matrix of triangular filters that turns a spectrum into a mel spectrum.

    Mels are proportional to log(1 + hertz / 700). Each triangle's corners are rounded down to bins.
    """
    builder, count, length = (
        sample_rate.builder,
        num_mel_bins.dim("num_mel_bins"),
        dft_length.dim("dft_length"),
    )
    if not (builder.guards.at_least(count, 0) and builder.guards.at_least(length, 0)):
        raise ShapeError(f"expected no negative size, got {builder.guards.show([count, length])}")
    rate, *edges = (
        cast(reshape(x, ()), DType.F64) for x in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    low, high = (log1p(edge / 700) for edge in edges)
    hertz = 700 * expm1(low + cast(iota(builder, count + 2), DType.F64) * (high - low) / (count + 2))
    corners = floor(hertz * (length + 1) / rate)
    left, centre, right = (narrow(corners, 0, start, count) for start in range(3))
    bins = unsqueeze(cast(iota(builder, length // 2 + 1), DType.F64), 1)
    slopes = where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return cast(where(equal(bins, centre), 1, pointwise("max", slopes, 0)), output_datatype)
