"""What `recurro compile` makes of a model: a plan with code for other CPUs, or an object for C."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from recurro.api.model import Model
from recurro.api.streaming.states import METADATA_KEY, state_pairs
from recurro.compiler.export.ahead_of_time import ObjectAndHeader, compile_object
from recurro.engines.cpu.machine.target import TARGETS, Target, host_target
from recurro.errors import InputError


def save_for(model: Model, path: Path, cpus: Sequence[Target]) -> None:
    """Saves a plan with code for these `cpus`, or for this machine if there are none."""
    if cpus and not _uses_cpu(model):
        device = model.core.options.device
        raise InputError(f"code for other CPUs needs the device cpu, and the model is on {device}")
    model.core.save(path, cpus)


def saved_cpus(model: Model) -> list[Target]:
    """Lists the CPUs that a model's plan was made for, unless that was only the machine that made it."""
    levels, host = {target.cpu: target for target in TARGETS.values()}, host_target()
    cpus = dict.fromkeys(
        levels[name] if name in levels and levels[name].needs.issuperset(code["needs"]) else host
        for code in model.core.store.saved_codes
        for name in [code["target"]]
        if code["engine"] == "cpu"
    )
    return list(cpus) if _uses_cpu(model) and list(cpus) != [host] else []


def _uses_cpu(model: Model) -> bool:
    return "cpu" in (model.core.options.device, *(rule.engine for rule in model.core.options.placement))


def object_of(
    model: Model,
    feeds: Mapping[str, Any],
    *,
    fixed: Collection[str],
    made_up: Collection[str],
    states: Mapping[str, str],
    target: Target,
    name: str,
) -> ObjectAndHeader:
    """Compiles a model into an object file and a header for C.

    The states are the given ones or the metadata's. They are never guessed, since they change the C entry.
    """
    _, arrays = model.core.checked_feeds(feeds, None)
    if states or METADATA_KEY in model.metadata:
        states = state_pairs(model.core, states or None)
    checked = {info.name: array for info, array in zip(model.inputs, arrays, strict=True)}
    return compile_object(
        model.core.source,
        checked,
        fixed=fixed,
        made_up=made_up,
        states=states,
        target=target,
        name=name,
        precision=model.core.options.precision,
    )
