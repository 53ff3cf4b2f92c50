"""Describes a lowered step for `explain`, in the same words on every native engine."""

from recurro.engines.engine import KernelReport
from recurro.ir.dims import Dim, total
from recurro.lower.kernels import Contraction, Loop, Map, Recurrence, Step, sums_of
from recurro.lower.offsets import nominal, points
from recurro.lower.scalar import extent


def report_of(step: Step, name: str, note: str, obstacle: str = "") -> KernelReport:
    """An engine gives an `obstacle` if it runs a recurrence in the step form as more than one kernel."""
    if isinstance(step, Loop) and step.kind == "loop":
        return KernelReport(name, step.kind, step.sources, note, _shape(step), step.reason, step.culprits)
    return KernelReport(name, step.kind, step.sources, note, _shape(step), obstacle)


def _shape(step: Step) -> str:
    sizes: dict[str, Dim] = {}
    match step:
        case Map():
            return " x ".join(str(extent(axis)) for axis in step.axes) or "1"
        case Contraction():
            sums = sums_of(step.scalars)
            depths = (total(points(x.axes) for x in step.products if s.number in x.weights) for s in sums)
            columns, depth = extent(step.unit) * len(sums), max(depths, key=nominal, default=0)
            sizes = {"batch": points(step.batch), "M": points(step.rows), "N": columns, "K": depth}
        case Recurrence():
            sizes = {"steps": extent(step.time), "groups": extent(step.group), "rows": extent(step.row)}
            sizes["state"] = total(carry.current.width for carry in step.carries)
        case Loop(condition=None):
            sizes = {"passes": extent(step.counter)}
    return " ".join(f"{name}={n}" for name, n in sizes.items() if n != 1 or name not in ("batch", "groups"))
