"""Checks that a lowered program keeps the rules that every engine relies on."""

from recurro.lower.kernels import Loop, Program, all_steps, inner_steps, loaded, stored
from recurro.lower.text import describe


def verify_program(program: Program) -> None:
    """Raises an AssertionError if a step reads unwritten scratch, or writes an input or a constant."""
    written = set()
    for step in all_steps(program.steps):
        if isinstance(step, Loop) or not inner_steps(step):
            # A loop may read what its earlier pass wrote, and an ordered map what its earlier points did.
            written.update(stored(step))
            unwritten = [x for x in loaded(step) if x.role == "scratch" and x.size != 0 and x not in written]
            protected = [x for x in stored(step) if x.role in ("input", "constant")]
            if unwritten or protected:
                fault = (
                    "reads scratch that nothing has written"
                    if unwritten
                    else f"writes its {protected[0].role}"
                )
                raise AssertionError(f"this step {fault}:\n{describe(Program((), (), (step,)))}")
