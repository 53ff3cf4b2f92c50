"""The allow-list of the safety net: the only ops that may run through `onnx.reference`.

That evaluator is wrong for many ops, and in the corners of many more. An op is listed only with cases that
check it against ONNX Runtime, in `tests/support/net_cases.py`. Its entry puts right or refuses what differs.
"""

from recurro.frontends.onnx.net import numbers as _registers_numbers  # noqa: F401
from recurro.frontends.onnx.net import strings as _registers_strings  # noqa: F401
from recurro.frontends.onnx.net import tabular as _registers_tabular  # noqa: F401
from recurro.frontends.onnx.net.entries import ALLOWED

__all__ = ["ALLOWED"]
