"""The variants of a graph of the Graph API, whose code follows the strides that its tensors declare."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recurro.compiler.pipeline import Request, Unit, run_passes
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.variants.cache import Sizes, VariantCache
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.legality import needing_no_data
from recurro.compiler.variants.policies import Declared
from recurro.compiler.variants.variant import Variant
from recurro.engines.engine import Compiled
from recurro.errors import UnsupportedError
from recurro.frontends.graph.boundary import Longest, Terminal
from recurro.frontends.graph.translate import Translation
from recurro.ir.dtype import DType
from recurro.ir.signature import Port, Signature
from recurro.ir.strides import dense_strides

#: The shape of each input. That of a `Longest` holds its value.
InputShapes = Sequence[tuple[int, ...]]


class GraphVariants:
    """Finds or compiles the code for each set of shapes, with named dims as symbols. Threads may share it."""

    def __init__(self, translation: Translation, store: CodeStore) -> None:
        if translation.refusal is not None:
            raise UnsupportedError(translation.refusal)
        self.translation, self.store = translation, store
        policy = Declared([[x.name] if isinstance(x, Longest) else x.dims for x in translation.inputs])
        self.cache = VariantCache[Variant](store, store.engines.default, "strided", policy)

    def select(self, shapes: InputShapes | None = None) -> tuple[Compiled, Sizes]:
        """The code for these shapes, by default those of the trial sizes, and its symbols' values."""
        shapes = shapes or shapes_for(self.translation, self.translation.trial)
        ports = self.translation.inputs
        own = [() if isinstance(port, Longest) else shape for port, shape in zip(ports, shapes, strict=True)]
        variant, sizes = self.cache.select(
            self._call(shapes),
            lambda x: x.signature.match(own, shapes.__getitem__),
            lambda key: Variant(self._unit(key, emits=True).code, key),
        )
        return variant.compiled, sizes

    def primitives(self) -> Unit:
        """The graph of primitives for the trial sizes, from which a device offers its schedules."""
        call = self._call(shapes_for(self.translation, self.translation.trial))
        return self._unit(self.cache.policy.key_for(call, None), emits=False)

    def _call(self, shapes: InputShapes) -> list[Port]:
        return [
            Port(info.name, DType.I64, (), shape)
            if isinstance(x, Longest)
            else Port(info.name, x.dtype, shape)
            for x, info, shape in zip(
                self.translation.inputs, self.translation.source.inputs, shapes, strict=True
            )
        ]

    def _unit(self, key: VariantKey, *, emits: bool) -> Unit:
        translation, engines = self.translation, self.store.engines

        def with_strides(signature: Signature) -> Signature:
            inputs = tuple(map(_strided, signature.inputs, translation.inputs))
            outputs = tuple(map(_strided, signature.outputs, translation.outputs))
            return Signature(inputs, outputs, signature.guards)

        with needing_no_data():
            request = Request(translation.source, key.ports, key.hints)
            return run_passes(request, lay_out=with_strides, engine=engines.open if emits else None)


def shapes_for(translation: Translation, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """The inputs' shapes for these values of the named dims, with each ragged row at its longest."""

    def number(dim: int | str | None) -> int:
        assert dim is not None
        return sizes[dim] if isinstance(dim, str) else dim

    ragged = [x for x in translation.inputs if isinstance(x, Terminal) and x.extents]
    batches = {x.tensor.ragged_offsets: number(x.extents[0]) for x in ragged}
    shapes: list[tuple[int, ...]] = []
    for port in translation.inputs:
        if isinstance(port, Longest):
            shapes.append((sizes[port.name],))
        elif port.extents:
            shapes.append((number(port.extents[0]) * number(port.extents[1]), *map(number, port.dims[1:])))
        else:
            shapes.append(tuple(batches[port.tensor] + 1 if d is None else number(d) for d in port.dims))
    return shapes


def _strided(port: Port, terminal: Terminal | Longest) -> Port:
    if isinstance(terminal, Longest):
        return port
    strides = terminal.strides(port.shape)
    dense = dense_strides(port.shape, range(len(port.shape)))
    is_row_major = all(size == 1 or a == b for size, a, b in zip(port.shape, strides, dense, strict=True))
    return port if is_row_major else replace(port, strides=strides)
