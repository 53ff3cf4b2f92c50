"""What each ATen op means in composites. An op without a rule goes by torch's decomposition of it."""

from recurro.frontends.torch.rules import (  # noqa: F401
    draws,
    images,
    indexing,
    piecewise,
    pointwise,
    products,
    reductions,
    values,
)
from recurro.frontends.torch.rules.rewrites import REWRITES
from recurro.frontends.torch.rules.table import RULES, OpCall
from recurro.frontends.torch.rules.views import VIEWS, Lens

__all__ = ["REWRITES", "RULES", "VIEWS", "Lens", "OpCall"]
