"""Traces torch code into source graphs."""

from recurro.frontends.torch import internals as _refuses_a_torch_without_them  # noqa: F401
