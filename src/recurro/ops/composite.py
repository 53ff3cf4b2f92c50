"""The registry of composites: ops that a builder expands into other ops.

A builder's annotated signature is the op's whole spec:

- Positional parameters are the operands: `Tensor`, `Tensor | None = None` if optional, `*parts: Tensor` if
  variadic. `TensorList` is a sequence of tensors, and `Item` is any kind of value.
- Keyword-only parameters are the attributes, required unless they have a default. Their types are `int`,
  `float`, `bool`, `str`, a `Literal`, `DType`, `Array`, `tuple[X, ...]`, and any of those `| None`.
- A `Subgraph` is keyword-only. A `Builder` receives the builder, and `Outputs` the number of results
  that the node names. An op that takes `Draws` is random.
- It returns one value, or a tuple or list of them. A node may name fewer than it returns.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from functools import cached_property
from types import EllipsisType, NoneType, UnionType
from typing import Any, Literal, NewType, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import Node
from recurro.ops.builder import Builder, Tensor
from recurro.ops.draws import Draws
from recurro.ops.items import Item, Subgraph

Outputs = NewType("Outputs", int)
F = TypeVar("F", bound=Callable[..., Any])

#: The ops of source nodes without a spec. The origin of a defined one has a body to expand. A foreign one
#: cannot be compiled, and has the attribute `reason`.
DEFINED, FOREIGN = "defined", "foreign"


@dataclass(frozen=True)
class OperandSpec:
    name: str
    kinds: tuple[type, ...]
    optional: bool
    variadic: bool


@dataclass(frozen=True)
class AttributeSpec:
    """`type` leaves out None, which an `optional` attribute has when it is not given."""

    name: str
    type: Any
    required: bool
    default: Any
    optional: bool

    @property
    def takes_array(self) -> bool:
        return bool(self.type == Array)

    def is_default(self, value: Any) -> bool:
        """By their text, which tells -0.0 from 0.0."""
        return not isinstance(value, np.ndarray) and repr(value) == repr(self.default)

    def convert(self, value: Any) -> Any:
        try:
            return _convert(value, self.type)
        except TypeError as error:
            raise ModelError(f"attribute {self.name}: expected {error}, got {value!r:.80}") from None


@dataclass(frozen=True)
class Method:
    """How an op appears in the Graph API, where that does not follow from its builder's signature."""

    #: By default the op's own.
    name: str | None = None
    #: The names of the results that it returns, if more than the first. `...` is as many as the caller asks.
    results: tuple[str, ...] | EllipsisType = ()
    #: Whether its operands are of one dtype, which a Python number among them then takes.
    elementwise: bool = False
    #: Whether the op chooses its result's dtype, so that the graph's defaults do not apply.
    own_dtype: bool = False
    #: The operand whose stride order its results follow. By default the first.
    strides_like: str | None = None


PLAIN, ELEMENTWISE, OWN_DTYPE = Method(), Method(elementwise=True), Method(own_dtype=True)


@dataclass(frozen=True, eq=False)
class Composite:
    """`onnx` is the op that it implements, as "Op" or "domain.Op", in the opsets below `before` if given."""

    name: str
    build: Callable[..., Any]
    onnx: str | None
    before: int | None
    sized_by: str | None
    method: Method | None

    @property
    def title(self) -> str:
        """Its name in the Graph API."""
        return (self.method and self.method.name) or self.name

    @cached_property
    def given_operands(self) -> tuple[OperandSpec, ...]:
        """Those that a node's author gives."""
        return self.operands[bool(self.sized_by) :]

    @cached_property
    def operands(self) -> tuple[OperandSpec, ...]:
        return tuple(
            OperandSpec(p.name, _options(hint), p.default is None, p.kind is p.VAR_POSITIONAL)
            for p, hint in self._parameters
            if p.kind is not p.KEYWORD_ONLY
        )

    @cached_property
    def attributes(self) -> Mapping[str, AttributeSpec]:
        return {
            p.name: AttributeSpec(
                p.name, _options(hint)[0], p.default is p.empty, p.default, NoneType in get_args(hint)
            )
            for p, hint in self._parameters
            if p.kind is p.KEYWORD_ONLY and hint not in (Subgraph, Builder, Outputs, Draws)
        }

    @cached_property
    def attribute_class(self) -> type:
        """The frozen class of a Graph API node's `attributes`. The op's saved table has its name."""
        name = "".join(word.capitalize() for word in self.name.split("_")) + "Attributes"
        return make_dataclass(name, self.attributes, frozen=True, kw_only=True)

    def node_attributes(self, **values: Any) -> Any:
        """The `attributes` of a Graph API node, which are None if the op has none."""
        defaults = {name: x.default for name, x in self.attributes.items() if not x.required}
        return self.attribute_class(**defaults | values) if self.attributes else None

    @cached_property
    def regions(self) -> tuple[str, ...]:
        return tuple(p.name for p, hint in self._parameters if hint is Subgraph)

    @cached_property
    def is_random(self) -> bool:
        return any(hint is Draws for _, hint in self._parameters)

    def checked_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` in the declared types. One that is unknown, missing or of another type is refused."""
        for name in given.keys() - self.attributes.keys():
            raise ModelError(f"unknown attribute {name!r}")
        for spec in self.attributes.values():
            if spec.required and spec.name not in given:
                raise ModelError(f"the attribute {spec.name} is missing")
        return {name: self.attributes[name].convert(value) for name, value in given.items()}

    def operand_specs(self, present: Sequence[bool]) -> list[OperandSpec]:
        """The spec of each operand of a node. Too many, or a missing one, is refused."""
        fixed = [spec for spec in self.operands if not spec.variadic]
        for position, spec in enumerate(fixed):
            if not spec.optional and not any(present[position : position + 1]):
                raise ModelError(f"the input {spec.name} is missing")
        extra = present[len(fixed) :]
        if extra and len(fixed) == len(self.operands):
            raise ModelError(f"expected at most {len(fixed)} inputs, got {len(present)}")
        if not all(extra):
            raise ModelError(f"one of the inputs {self.operands[-1].name} is missing")
        return [*fixed[: len(present)], *self.operands[-1:] * len(extra)]

    def expand(
        self,
        builder: Builder,
        operands: Sequence[Item | None],
        attributes: Mapping[str, Any],
        outputs: int,
        regions: Sequence[Subgraph] = (),
        key: Tensor | None = None,
    ) -> list[Item]:
        """Runs the builder, and gives its first `outputs` results."""
        for spec, item in zip(self.operand_specs([x is not None for x in operands]), operands, strict=True):
            if item is not None and not isinstance(item, spec.kinds):
                raise ModelError(
                    f"{spec.name}: expected a {spec.kinds[0].__name__}, got {type(item).__name__}"
                )
        given = {Builder: builder, Outputs: outputs, Draws: Draws(key)}
        context = {name: given[kind] for name, kind in self._context}
        built = self.build(
            *operands, **attributes, **context, **dict(zip(self.regions, regions, strict=True))
        )
        results = list(built) if isinstance(built, tuple | list) else [built]
        if len(results) < outputs:
            raise ModelError(f"expected at most {len(results)} outputs, got {outputs}")
        return results[:outputs]

    @cached_property
    def _context(self) -> list[tuple[str, Any]]:
        return [(p.name, hint) for p, hint in self._parameters if hint in (Builder, Outputs, Draws)]

    @cached_property
    def _parameters(self) -> list[tuple[inspect.Parameter, Any]]:
        hints = get_type_hints(self.build)
        return [(p, hints[p.name]) for p in inspect.signature(self.build).parameters.values()]


#: Filled by importing `recurro.ops.composites`.
COMPOSITES: dict[str, Composite] = {}


def composite(
    name: str,
    *,
    onnx: str | None = None,
    before: int | None = None,
    sized_by: str | None = None,
    method: Method | None = PLAIN,
) -> Callable[[F], F]:
    """Registers a builder, which stays a plain function that other builders may call.

    It takes the newest form of the ONNX op, with the attributes' names in snake case. An op whose meaning was
    different in older opsets has a second builder, with the opset that changed it as `before`.

    An op whose results' sizes depend on the data names the composite that computes them as `sized_by`. That
    one takes the same operands and some of the attributes, and gives this builder's first operand. A front
    end makes a node for each, so that the graph can be cut between them.

    `make generate` gives it a method of `Graph`, unless `method` is None or it has a `before`.
    """

    def register(build: F) -> F:
        assert name not in COMPOSITES, name
        COMPOSITES[name] = Composite(name, build, onnx, before, sized_by, None if before else method)
        return build

    return register


def display_op(node: Node) -> str:
    """The op of a source node, as its author wrote it."""
    return node.op if node.origin is None else node.origin.op


def is_listed(node: Node) -> bool:
    """Whether a source node is one of the model's own, rather than a stored tensor or a count of sizes."""
    return node.origin is not None


def describe(node: Node) -> str:
    """A source node, for a message."""
    if node.name:
        return f"{display_op(node)} node {node.name!r}"
    named = [value.name for value in node.outputs if value.name]
    return f"{display_op(node)} node" + (f" that gives {named[0]!r}" if named else "")


def _options(hint: Any) -> tuple[Any, ...]:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return tuple(option for option in options if option is not NoneType)


def _convert(value: Any, hint: Any) -> Any:
    """Raises a TypeError that says what was expected."""
    if get_origin(hint) is tuple:
        if not isinstance(value, list | tuple):
            raise TypeError("a list")
        return tuple(_convert(element, get_args(hint)[0]) for element in value)
    if get_origin(hint) is Literal:
        if not isinstance(value, str | int) or value not in get_args(hint):
            raise TypeError(f"one of {', '.join(map(repr, get_args(hint)))}")
        return value
    if hint == Array:
        accepted, expected = isinstance(value, np.ndarray), "a tensor"
    else:
        kinds, expected = _SCALARS[hint]
        accepted = isinstance(value, kinds)
    if not accepted:
        raise TypeError(expected)
    return value if hint == Array else hint(value)


_SCALARS: Mapping[Any, tuple[Any, str]] = {
    bool: (int, "0 or 1"),
    int: (int, "an integer"),
    float: (int | float, "a number"),
    str: (str, "a string"),
    DType: (DType, "a dtype"),
}
