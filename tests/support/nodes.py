"""Models of one node, as rows of a table, checked against ONNX Runtime or a function on arrays."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import recurro
from support.compare import assert_outputs_match

#: What the letters in a shape stand for, in one call after another.
SIZES = ({"n": 2, "t": 11}, {"n": 3, "t": 14}, {"n": 1, "t": 21})
#: The opsets of the domains that an op's name may start with.
DOMAINS = {"com.microsoft": 1}


@dataclass(frozen=True)
class Fed:
    """An input of the model. `draw(rng, shape, sizes)` gives its elements; by default they are normal."""

    shape: tuple[int | str, ...]
    dtype: str = "float32"
    draw: Callable = lambda rng, shape, sizes: rng.standard_normal(shape)

    def array(self, rng, sizes):
        shape = tuple(sizes.get(dim, dim) for dim in self.shape)
        return np.asarray(self.draw(rng, shape, sizes)).astype(self.dtype)


def fed(*shape, dtype="float32"):
    return Fed(shape, dtype)


def integers(low, high, *shape, dtype="int64"):
    """From `low` up to but not including `high`, which may be a letter."""
    return Fed(shape, dtype, lambda rng, shape, sizes: rng.integers(low, sizes.get(high, high), shape))


def exactly(values, dtype="float32"):
    return Fed(np.shape(values), dtype, lambda rng, shape, sizes: np.array(values, dtype))


def stored(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


class Case:
    """An operand is `Fed`, None, or something to store. `oracle` takes the operands as arrays."""

    def __init__(self, op, *operands, outputs=1, opset=22, oracle=None, tolerance=None, **attributes):
        self.op, self.operands, self.attributes = op, operands, attributes
        self.outputs, self.opset, self.oracle, self.tolerance = outputs, opset, oracle, tolerance
        self.inputs = {f"x{n}": x for n, x in enumerate(operands) if isinstance(x, Fed)}

    def __repr__(self):
        operands = (
            f"{x.dtype}{list(x.shape)}" if isinstance(x, Fed) or np.size(x) > 8 else np.asarray(x).tolist()
            for x in self.operands
        )
        parts = [self.op, *operands, *(f"{key}={value}" for key, value in self.attributes.items())]
        return "-".join(map(str, parts)).replace(" ", "").replace("'", "")

    def model(self):
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.operands)]
        results = [f"y{n}" for n in range(self.outputs)]
        domain, _, op = self.op.rpartition(".")
        graph = helper.make_graph(
            [helper.make_node(op, names, results, domain=domain, **self.attributes)],
            self.op,
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape
                )
                for name, x in self.inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [
                numpy_helper.from_array(np.asarray(x), name)
                for name, x in zip(names, self.operands, strict=True)
                if name and name not in self.inputs
            ],
        )
        opsets = [
            helper.make_opsetid(*pair)
            for pair in ({"": self.opset} | {domain: DOMAINS.get(domain, self.opset)}).items()
        ]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def feeds(self, sizes):
        rng = np.random.default_rng(list(sizes.values()))
        return {name: x.array(rng, sizes) for name, x in self.inputs.items()}

    def expected(self, feeds):
        if self.oracle is None:
            results = onnxruntime.InferenceSession(self.model().SerializeToString()).run(None, feeds)
        else:
            with np.errstate(all="ignore"):
                results = self.oracle(*(feeds.get(f"x{n}", x) for n, x in enumerate(self.operands)))
            results = results if isinstance(results, tuple) else [results]
        return {f"y{n}": np.asarray(y) for n, y in enumerate(results)}

    def against_the_reference_engine(self):
        """For an op that older releases of ONNX Runtime lack. Another test checks that engine against it."""
        case = copy.copy(self)
        case.expected = lambda feeds: recurro.compile(self.model(), device="reference").run(feeds)
        return case

    def run(self, device):
        return recurro.compile(self.model(), device=device, fallback=False).run(self.feeds(SIZES[0]))

    def check(self, device):
        """Runs it with its letters symbolic, and on the reference engine, where that is quick, fixed too."""
        shapes = {name: x.shape for name, x in self.inputs.items()}
        is_free = any(isinstance(dim, str) for shape in shapes.values() for dim in shape)
        model = recurro.compile(self.model(), device=device, fallback=False, shapes=shapes)
        runs = [(model, sizes) for sizes in SIZES[: 2 if is_free else 1]]
        if is_free and device == "reference":
            runs.append((recurro.compile(self.model(), device=device, fallback=False), SIZES[2]))
        for model, sizes in runs:
            feeds = self.feeds(sizes)
            got, want = model.run(feeds), self.expected(feeds)
            assert_outputs_match(got, want, atol=self.tolerance, rtol=self.tolerance)
            for name, y in want.items():
                assert y.dtype.kind == "f" or self.tolerance or np.array_equal(got[name], y)


def cases(*rows):
    return pytest.mark.parametrize("case", rows, ids=repr)


def refusals(*rows):
    """Each row is a case, and words that the refusal must hold."""
    return pytest.mark.parametrize(("case", "words"), rows, ids=[repr(case) for case, _ in rows])
