"""The fallback's list of ops: the only ones that may run through `onnx.reference`.

That evaluator is wrong for many ops, and in the corners of many more. An op is listed only with cases that
check it against ONNX Runtime, in `tests/support/fallback_cases.py`. Its entry puts right or refuses what
differs.
"""

from recurro.frontends.onnx.fallback_ops import numbers as _registers_numbers  # noqa: F401
from recurro.frontends.onnx.fallback_ops import strings as _registers_strings  # noqa: F401
from recurro.frontends.onnx.fallback_ops import tabular as _registers_tabular  # noqa: F401
from recurro.frontends.onnx.fallback_ops.entries import ALLOWED

__all__ = ["ALLOWED"]
