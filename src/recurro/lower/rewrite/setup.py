"""Moves the work that depends only on steady inputs into a setup program, which runs only when they change.

That is how weights that arrive as inputs are packed once.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from recurro.ir.signature import Port, Signature
from recurro.lower.kernels import Map, Program, Step, loaded, relocated, stored
from recurro.lower.offsets import points
from recurro.lower.rewrite.fuse import pruned
from recurro.lower.scalar import Buffer


class Setup:
    """The split of a program into its setup and the `program` that is left for every call.

    An engine offers its own packing kernels to `takes`.
    """

    def __init__(self, program: Program, signature: Signature) -> None:
        self.signature, self._maps = signature, list[Map]()
        self._inputs = {
            x: port for x, port in zip(program.inputs, signature.inputs, strict=True) if port.steady
        }
        self._steady = set(self._inputs)
        # A buffer that has parts is steady only if they all are.
        changing: set[Buffer] = set()
        for step in program.steps if self._inputs else ():
            if not self._is_steady(step, lambda x: x.role != "input" and x not in changing):
                changing.update(stored(step))
        self._changing = changing
        self.program = replace(program, steps=tuple(step for step in program.steps if not self.takes(step)))
        #: The program that fills the inputs that `close` has added, from the steady ones.
        self.own: tuple[Program, Signature] | None = None

    def holds(self, buffer: Buffer) -> bool:
        """Whether a buffer is a steady input, or is filled in the setup."""
        return buffer in self._steady

    def takes(self, step: Step) -> bool:
        """Moves `step` into the setup if it depends on steady inputs alone, and tells whether it did."""
        if not self._inputs or not self._changing.isdisjoint(stored(step)):
            return False
        if not isinstance(step, Map) or not self._is_steady(step, self.holds):
            return False
        self._maps.append(step)
        self._steady.update(stored(step))
        return True

    def close(self, used: Iterable[object]) -> None:
        """Ends the setup. Those of its results that the kernels have `used` become the last inputs of
        `program`.
        """
        results = [x for x in dict.fromkeys(used) if isinstance(x, Buffer) and x in self._steady]
        if not (results := [x for x in results if x not in self._inputs]):
            return
        ports = tuple(Port(f"packed {n}", x.dtype, (x.size,), passed_on=True) for n, x in enumerate(results))
        own = {
            x: Buffer(x.dtype, x.size, "input" if x in self._inputs else "output", n)
            for n, x in enumerate((*self._inputs, *results))
        }
        steps = (relocated(step, lambda x, at: (own.get(x, x), at)) for step in pruned(self._maps, results))
        inputs, outputs = (tuple(own[x] for x in side) for side in (self._inputs, results))
        plain = tuple(replace(port, steady=False) for port in self._inputs.values())
        self.own = Program(inputs, outputs, tuple(steps)), Signature(plain, ports)

        self.program = replace(self.program, inputs=(*self.program.inputs, *results))
        self.signature = replace(self.signature, inputs=(*self.signature.inputs, *ports))
        for position, buffer in enumerate((*self.program.inputs, *self.program.outputs)):
            buffer.role, buffer.position = "input" if buffer in results else buffer.role, position

    def _is_steady(self, step: Step, is_known: Callable[[Buffer], bool]) -> bool:
        return (
            isinstance(step, Map)
            and not step.ordered
            and isinstance(points(step.axes), int)
            and all(x.symbols <= set(step.axes) for x in step.scalars)
            and all(x.role == "scratch" and isinstance(x.size, int) for x in stored(step))
            and all(x.role == "constant" or x in self._inputs or is_known(x) for x in loaded(step))
        )
