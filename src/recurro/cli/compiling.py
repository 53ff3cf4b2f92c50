"""The command `compile`, which writes a plan, or an object file and its C header."""

import enum
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from recurro.api.generating import DEFAULT_SIZE
from recurro.cli import reports
from recurro.cli.archives import check_destination
from recurro.cli.feeds import assignments
from recurro.cli.flags import Json, ModelFlags, States, is_plan, output_option, refuse, with_model_flags
from recurro.errors import InputError
from recurro.plan.atomic import replacing


class Emit(enum.StrEnum):
    PLAN = "plan"
    OBJECT = "object"


@with_model_flags
def compile_command(
    flags: ModelFlags,
    output: Annotated[Path | None, output_option("PATH", "The plan, or the object's folder.")] = None,
    emit: Annotated[
        Emit, Option(help="A plan for Python, or an object file and a header for C.")
    ] = Emit.PLAN,
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=T,1,64", help="An input's shape; a name is a free size.")
    ] = None,
    target: Annotated[str | None, Option(help="x86-64 or aarch64. By default, this machine.")] = None,
    cpu: Annotated[
        str | None, Option(metavar="A,B", help="Such as x86-64-v3. A plan may have several.")
    ] = None,
    name: Annotated[str | None, Option(help="The prefix of an object's files and functions.")] = None,
    state: States = None,
    as_json: Json = False,
) -> None:
    """Write a plan that starts at once, or an object file that needs no Python."""
    from recurro.api import shipping
    from recurro.compiler.export.c_header import identifier
    from recurro.engines.cpu.machine.target import named_target

    cpus = list(dict.fromkeys(named_target(target, x) for x in ([None] if cpu is None else cpu.split(","))))
    named, sized = _free_sizes(shape or ())
    path, flags = flags.path, replace(flags, shape=sized)
    if emit is Emit.PLAN:
        refuse("is for --emit object", {"--name": name, "--state": state})
        output = output or Path(f"{path.stem}.rcr")
        check_destination(
            output, None if path.exists() and is_plan(path) else path, flags.inputs, flags.placement
        )
        model = flags.open(named)
        with flags.feeding(model) as feeds:
            model.prepare(feeds.arrays)
        others = cpus if target or cpu else shipping.saved_cpus(model)
        shipping.save_for(model, output, others)
        return reports.of_plan(output, [x.cpu for x in others]).show(feeds, as_json)

    unsuited = {
        "--device": flags.device not in (None, "cpu"),
        "--threads": flags.threads not in (None, 1),
        "--placement": flags.placement,
        "a second --cpu": cpus[1:],
        "a name in --shape": named,
    }
    refuse("does not suit an object, which has fixed shapes and runs on one thread of one CPU", unsuited)
    folder, name = output or Path(), identifier(path.stem) if name is None else name
    with warnings.catch_warnings(action="ignore"):  # They are of how the model would run in Python.
        model = replace(flags, device="reference", threads=None).open()
    with flags.feeding(model) as feeds:
        if feeds.guessed:
            raise InputError(
                f"an object has fixed shapes: give --shape for {', '.join(map(repr, feeds.guessed))}"
            )
        built = shipping.object_of(
            model,
            feeds.arrays,
            fixed=assignments("--value", flags.value or ()),
            made_up=feeds.generated,
            states=named_states(state or (), [info.name for info in model.outputs]),
            target=cpus[0],
            name=name,
        )
    folder.mkdir(parents=True, exist_ok=True)
    files = folder / f"{name}.o", folder / f"{name}.h"
    with replacing(files[0]) as code, replacing(files[1]) as header:
        code.write(built.object.code)
        header.write(built.header.encode())
    return reports.of_object(built, files).show(feeds, as_json)


def _free_sizes(shapes: Sequence[str]) -> tuple[dict[str, list[int | str]], list[str]]:
    """The shapes that have names in them, and the flags with a size to try in place of each name.

    `T:200` is the name T, tried at 200.
    """
    named, sized = {}, []
    for name, text in assignments("--shape", shapes).items():
        dims = [dim.strip().partition(":") for dim in text.split(",")]
        if any(word.isidentifier() for word, _, _ in dims):
            if not all(word.isidentifier() or (word.isdecimal() and not colon) for word, colon, _ in dims):
                raise InputError(f"--shape of {name!r} must be sizes and names such as T,1,64; got {text!r}")
            named[name] = [word if word.isidentifier() else int(word[:20]) for word, _, _ in dims]
            text = ",".join(
                size or str(DEFAULT_SIZE) if word.isidentifier() else word for word, _, size in dims
            )
        sized.append(f"{name}={text}")
    return named, sized


def named_states(pairs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """A flag may hold several pairs with commas between, unless a name has commas of its own."""
    states: dict[str, str] = {}
    for flag in pairs:
        for pair in flag.split(",") if flag.count("=") == flag.count(",") + 1 else [flag]:
            output = next((x for x in outputs if pair.startswith(f"{x}=")), pair.partition("=")[0])
            if "=" not in pair or output in states:
                raise InputError(f"--state takes OUTPUT=INPUT, with each output once; got {pair!r}")
            states[output] = pair[len(output) + 1 :]
    return states
