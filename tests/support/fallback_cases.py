"""Nodes that no engine takes, with their corners, for checking the fallback against ONNX Runtime."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

RNG = np.random.default_rng(0)
ML = "ai.onnx.ml."
NAN, INF = np.nan, np.inf


class Row:
    """One node, whose operands are all fed. `through` maps an operand or a result to a dtype that NumPy
    cannot hand to ONNX Runtime: the operand is cast to it from float32, or the result from it."""

    def __init__(self, op, *operands, outputs=1, opset=None, through=None, **attributes):
        self.op, self.attributes, self.through = op, attributes, through or {}
        self.names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
        self.feeds = {name: _array(x) for name, x in zip(self.names, operands, strict=True) if name}
        self.results, self.opset = [f"y{n}" for n in range(outputs)], opset

    def __repr__(self):
        shown = {key: x for key, x in self.attributes.items() if isinstance(x, int | float | str)}
        parts = [self.op, *(f"{x.dtype}{list(x.shape)}" for x in self.feeds.values()), self.opset]
        return "-".join(map(str, [*parts, *shown.items(), *self.through.values()])).replace(" ", "")

    def model(self):
        domain, _, op = self.op.rpartition(".")
        inner = {name: f"{name}_" for name in self.through}
        inputs, outputs = ([inner.get(x, x) for x in side] for side in (self.names, self.results))
        nodes = [
            *(helper.make_node("Cast", [x], [inner[x]], to=self.through[x]) for x in inner if x[0] == "x"),
            helper.make_node(op, inputs, outputs, "node", domain=domain, **self.attributes),
            *(helper.make_node("Cast", [inner[y]], [y], to=TensorProto.FLOAT) for y in inner if y[0] == "y"),
        ]
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        graph = helper.make_graph(nodes, op, declared, map(helper.make_empty_tensor_value_info, self.results))
        opsets = {"": 21} | {domain: self.opset or (3 if domain else 21)}
        return helper.make_model(
            graph, ir_version=13, opset_imports=itertools.starmap(helper.make_opsetid, opsets.items())
        )


def _array(x):
    array = np.asarray(x)
    if isinstance(x, np.ndarray | np.generic) and array.dtype.kind != "U":
        return array
    return array.astype({"U": object, "f": np.float32}.get(array.dtype.kind, array.dtype))


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def words(*shape):
    return RNG.choice(["", "a", "Bé", "two words", "日本", " x "], shape).astype(object)


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


def _on_strings():
    x, flags = words(3, 4), RNG.random((3, 1)) < 0.5
    yield from (Row("Concat", x, words(3, n), x, axis=-1) for n in (0, 2))
    yield from (Row("Equal", x, y) for y in (words(4), words()[()]))
    yield from (Row("Expand", words(3, 1), shape) for shape in ([2, 1, 4], [1], [3, 0]))
    yield from (Row("Flatten", words(2, 3, 2), axis=axis) for axis in (0, -1, 3))
    yield from (Row("Gather", x, i, axis=-1) for i in (-1, [[0, -4], [3, 3]], np.int32([2]), np.int64([])))
    yield from (Row("Gather", words(4), i) for i in (2, np.zeros((2, 0), np.int64)))
    yield from (
        Row("GatherElements", x, i, axis=axis)
        for axis in (0, -1)
        for i in (RNG.integers(-3, 3, (3, 4)), [[0, -1]])
    )
    yield from (Row("GatherND", x, i) for i in ([[0, -1], [2, 1]], [[1]], [1, 2]))
    yield Row("GatherND", x, [[1], [0], [-1]], batch_dims=1)
    yield from (Row("Reshape", x, shape) for shape in ([0, 2, -1], [12]))
    yield Row("Reshape", words(0, 3), [3, 0], allowzero=1)
    yield from (Row("ScatterElements", x, [[0, -1]], words(1, 2), axis=axis) for axis in (0, -1))
    yield from (
        Row("ScatterND", x, i, words(*shape)) for i, shape in (([[0, -1]], [1]), ([[2], [0]], [2, 4]))
    )
    yield from (
        Row("Shape", x, **ends)
        for ends in (
            {},
            {"start": -1},
            {"end": -1},
            {"start": -9, "end": 9},
            {"start": 1, "end": 0},
            {"end": -9},
        )
    )
    yield from (Row("Size", y) for y in (x, words(0, 2)))
    yield from (
        Row("Slice", x, *ends)
        for ends in (
            ([1], [99]),
            ([-1], [-99], [-1], [-2]),
            ([2], [1]),
            ([-99], [-99], [0], [-1]),
            ([99, 0], [0, -1], None, [-1, 2]),
        )
    )
    yield Row("Slice", x, starts=[1], ends=[-1], axes=[1], opset=9)
    yield from (Row("Split", x, sizes, axis=-1, outputs=2) for sizes in ([1, 3], [4, 0]))
    yield Row("Split", words(7), num_outputs=3, outputs=3)
    yield Row("Split", x, axis=1, outputs=2, opset=13)
    yield Row("Split", x, split=[1, 2], outputs=2, opset=11)
    yield from (Row("Squeeze", words(1, 3, 1), *axes) for axes in ([], [[-1]], [[2, 0]]))
    yield from (Row("Squeeze", words(1, 3, 1), axes=axes, opset=11) for axes in ([0], [2, 0], [-3, -1]))
    yield from (Row("Unsqueeze", x, axes) for axes in ([0], [-1, 1], [3, 0]))
    yield from (Row("Unsqueeze", x, axes=axes, opset=11) for axes in ([0], [-1, 1], [2, 0]))
    yield from (Row("Tile", x, times) for times in ([2, 3], [1, 0]))
    yield from (Row("Transpose", words(2, 3, 4), **order) for order in ({}, {"perm": [1, 2, 0]}))
    yield from (Row("Where", c, x, words(4)) for c in (flags, True))
    yield from (
        Row("ReverseSequence", x, n, batch_axis=b, time_axis=1 - b)
        for b, n in ((0, [4, 1, 0]), (1, [3, 2, 1, 0]))
    )
    yield from (Row("StringConcat", x, y) for y in (x, words(4), "é"))
    yield Row("StringConcat", "a", "b")
    lines = ["a b  c ", "", " ", "a,b,,c,", ",", "é\tf g"]
    for more in (
        {},
        {"delimiter": ","},
        {"delimiter": ",,"},
        {"delimiter": ""},
        {"maxsplit": 1},
        {"maxsplit": 0},
        {"delimiter": ",", "maxsplit": 2},
    ):
        yield from (
            Row("StringSplit", y, outputs=2, **more)
            for y in (np.reshape(lines, (2, 3)), ["a,b c", "d"], words(0), "a b,c")
        )
    for pattern in (r"\w+", r"(?i)bÉ|a", r".*\s.*", r"\d*", r"[^a]{2}", r"[[:alpha:]]+", r"a$\n"):
        yield Row("RegexFullMatch", ["", "a", "Bé", "a\n", "٣", "1", "two words", "a\vb"], pattern=pattern)
    text = ["Monday", "", "the day", "THE", "the", "Été", "Straße"]
    for action, exact in itertools.product(("NONE", "LOWER", "UPPER"), (0, 1)):
        for y in (text, [text], ["the"], [["the"]]):
            yield Row(
                "StringNormalizer",
                y,
                case_change_action=action,
                is_case_sensitive=exact,
                stopwords=["the", "ÉTÉ"],
                locale="C.UTF-8",
            )
    yield Row("StringNormalizer", text, locale="C.UTF-8")


def _casts():
    for x in (
        np.int64([0, -7, 1 << 62]),
        np.uint8([255]),
        [True, False],
        [0.0, -0.0, 1.0, 0.1, 1e-9, 123456789.0, NAN, INF, -INF],
        np.float64([0.1, 1 / 3]),
        np.float16([0.1, 2]),
        words(2),
    ):
        yield Row("Cast", x, to=TensorProto.STRING)
        yield Row("CastLike", x, words(1))
    for to in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16):
        yield Row("Cast", ["1", "-2.5", "1e3", "NaN", "-INF", "+inf", " 7"], to=to)
    for to in (TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8, TensorProto.BOOL):
        yield from (Row("Cast", x, to=to) for x in (["0", "12", " 7"], ["1.5", "-3"]))
    yield Row("CastLike", ["1", "0.5"], floats(1))
    numbers = np.float32([0, -0.0, 0.3, -0.5, 0.5, 1.5, 2.5, -2.5, 7.6, -8.6, 17, 300, 464, 1e6, -1e6, 1e-9])
    for to in NARROW_FLOATS:
        for saturate in (0, 1):
            yield Row(
                "Cast",
                np.append(numbers, np.float32([NAN, INF, -INF])),
                to=to,
                saturate=saturate,
                through={"y0": to},
            )
        yield from (Row(op, [0, NAN, 1e9, -INF], through={"x0": to}) for op in ("IsInf", "IsNaN"))
        yield Row("CastLike", numbers, [0.0], through={"x1": to, "y0": to})
        yield Row("Cast", numbers[:12], to=TensorProto.INT32, through={"x0": to})
    for mode in ("up", "down", "nearest"):
        to = TensorProto.FLOAT8E8M0
        yield Row("Cast", np.abs(numbers[2:]), to=to, round_mode=mode, through={"y0": to}, opset=25)
    for to in NARROW_INTEGERS:
        yield from (
            Row("Cast", x, to=to, through={"y0": to}, opset=25)
            for x in ([0, -0.3, 0.5, 0.6, 1.4], np.float16([0.4, 1]), np.int32([0, 1, -9, 77]))
        )
    for to in (*NARROW_FLOATS, *NARROW_INTEGERS):
        x, zeros = np.float32(numbers.reshape(4, 4)), np.float32([0, 1, 1, 0]) * (to in NARROW_INTEGERS)
        for scale, zero, layout in (
            (0.5, 0.0, {}),
            (np.float32([1, 2, 0.25, 3]), zeros, {"axis": 0}),
            (np.float32([[1, 2]] * 4), np.zeros((4, 2), "f"), {"block_size": 2}),
        ):
            yield Row("QuantizeLinear", x, scale, zero, through={"x2": to, "y0": to}, opset=25, **layout)
            yield Row(
                "DequantizeLinear",
                np.float32(RNG.integers(0, 2, (4, 4))),
                scale,
                zero,
                through={"x0": to, "x2": to},
                opset=25,
                **layout,
            )
        yield Row("QuantizeLinear", x, 2.0, output_dtype=to, saturate=0, through={"y0": to}, opset=25)
        yield Row("DequantizeLinear", np.float32([0, 1]), np.float16(3), through={"x0": to}, opset=25)
    for x, to in (
        (floats(2, 3), TensorProto.INT32),
        (np.int64(-1), TensorProto.DOUBLE),
        (floats(0), TensorProto.UINT32),
    ):
        yield Row("BitCast", x, to=to, opset=26)


NARROW_FLOATS = (
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E5M2FNUZ,
)
NARROW_INTEGERS = (TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2)


def _on_numbers():
    yield from (
        Row("Det", x)
        for x in (floats(3, 3), floats(2, 1, 2, 2), floats(1, 1), np.ones((2, 2), "f"), floats(0, 2, 2))
    )
    boxes, scores = np.abs(floats(2, 9, 4)), floats(2, 3, 9)
    boxes[:, 1], boxes[:, 2], scores[0, 0, :4] = boxes[:, 0], 0, 0.5
    for centre in (0, 1):
        for limits in (
            [],
            [[4]],
            [[99], [0.2]],
            [[3], [0.0], [0.5]],
            [[0], [0.5]],
            [[9], [1.0], [-9.0]],
            [[9], None, [9.0]],
            [3, 0.5, 0.0],
            [[-1]],
        ):
            yield Row("NonMaxSuppression", boxes, scores, *limits, center_point_box=centre)
    rois = np.float32([[0, 0, 4, 3], [1.5, 0.5, 1.7, 0.6], [-3, -3, 9, 9], [3, 3, 1, 1]])
    for mode, shift, ratio in itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel"), (0, 2)):
        yield Row(
            "RoiAlign",
            floats(2, 2, 5, 6),
            rois,
            [1, 0, 0, 1],
            mode=mode,
            coordinate_transformation_mode=shift,
            sampling_ratio=ratio,
            output_height=2,
            output_width=3,
            spatial_scale=0.8,
        )
    yield Row("RoiAlign", floats(2, 2, 5, 6), rois, [1, 0, 0, 1], opset=11)
    yield Row("DeformConv", floats(1, 1, 3, 4), floats(2, 1, 2, 2), floats(1, 8, 2, 3) * 2)
    yield Row(
        "DeformConv",
        floats(2, 4, 4, 3),
        floats(2, 2, 2, 1),
        floats(2, 8, 2, 4),
        floats(2),
        floats(2, 4, 2, 4),
        group=2,
        offset_group=2,
        pads=[1, 0, 0, 1],
        strides=[2, 1],
        dilations=[2, 1],
    )
    grams = {"ngram_counts": [0, 2], "ngram_indexes": [3, 0, 1, 2], "max_gram_length": 2}
    tokens = np.int64([[1, 2, 1, 3, 2, 2], [5, 5, 5, 5, 5, 1]])
    for mode, low, skip in itertools.product(("TF", "IDF", "TFIDF"), (1, 2), (0, 2)):
        options = {"mode": mode, "min_gram_length": low, "max_skip_count": skip} | grams
        yield Row("TfIdfVectorizer", tokens, pool_int64s=[1, 2, 1, 2, 2, 2], **options)
        yield Row(
            "TfIdfVectorizer",
            tokens[0].astype(str),
            pool_strings=list("121222"),
            weights=[0.5, 1.5, 2.0, 3.0],
            **options,
        )
    yield from (
        Row(
            "TfIdfVectorizer",
            x,
            pool_int64s=[1, 2, 1, 2, 2, 2],
            mode="TF",
            min_gram_length=1,
            max_skip_count=0,
            **grams,
        )
        for x in (tokens[:, :0], tokens[:1], tokens[0, :1])
    )


def _placed():
    """Ops that an engine takes, unless a placement sends them to the fallback."""
    x = np.float32([[0, -0.0, 0.3, -2], [100, -100, INF, -INF], [NAN, 1e-9, 1e30, -1]])
    for op in ("Abs", "Exp", "Neg", "Relu", "Sigmoid", "Tanh"):
        yield from (Row(op, y) for y in (x, x[0, 2], x[:0]))
    for op in ("Add", "Mul", "Sub"):
        yield from (Row(op, *pair) for pair in ((x, x[0]), (x[0, 2], x[0, 3]), np.int32([[2**31 - 1], [-2]])))
    for left, right in (((2, 1, 3, 4), (5, 4, 2)), ((4,), (4,)), ((3, 0), (0, 2))):
        yield Row("MatMul", floats(*left), floats(*right))


def _preprocessing():
    x = np.float32([[1, -2, 0], [0, 0, 0], [-3, -1, -2], [0.5, 4, 1]])
    kinds = (x, x[0], x.astype(np.int64), x.astype(np.float64))
    yield from (
        Row(ML + "ArrayFeatureExtractor", y, i) for y in (*kinds, words(2, 3)) for i in ([2, 0], [[1]])
    )
    yield from (Row(ML + "Binarizer", y, threshold=0.5) for y in kinds[:2])
    yield from (
        Row(ML + "Scaler", y, offset=o, scale=[0.5 * n for n in o])
        for y in kinds
        for o in ([1.0], [1.0, 2.0, -3.0])
    )
    yield from (
        Row(ML + "Normalizer", y, norm=norm) for y in (*kinds, np.abs(x)) for norm in ("MAX", "L1", "L2")
    )
    yield from (Row(ML + "FeatureVectorizer", y, y, inputdimensions=[2, 4]) for y in kinds)
    for fill in ([9.0], [7.0, 8.0, 9.0]):
        yield Row(ML + "Imputer", x, imputed_value_floats=fill)
        yield Row(
            ML + "Imputer", np.where(x < 0, NAN, x), imputed_value_floats=fill, replaced_value_float=NAN
        )
    yield Row(ML + "Imputer", kinds[2], imputed_value_int64s=[5], replaced_value_int64=-2)
    yield from (Row(ML + "OneHotEncoder", y, cats_int64s=[4, 0, -2]) for y in kinds)
    yield Row(ML + "OneHotEncoder", words(5), cats_strings=["a", "日本"])
    keys = {
        "keys_strings": (["a", "Bé"], words(2, 4)),
        "keys_int64s": ([0, -2], kinds[2]),
        "keys_floats": ([0.5, NAN], [0.5, NAN, 1]),
    }
    values = {"values_strings": ["p", "a long one"], "values_int64s": [5, 6], "values_floats": [0.25, -1.0]}
    for (key, (listed, y)), value, opset in itertools.product(keys.items(), values.items(), (2, 4)):
        yield Row(ML + "LabelEncoder", y, opset=opset, **{key: listed}, **dict([value]))
    yield Row(ML + "LabelEncoder", words(0), keys_strings=["a"], values_int64s=[1], default_int64=7)
    yield from (
        Row(ML + "LabelEncoder", ["a", "b"], keys_strings=["a", "a"], values_int64s=[1, 2], opset=n)
        for n in (2, 4)
    )
    yield Row(
        ML + "LabelEncoder",
        words(6),
        keys_strings=["a"],
        values_tensor=tensor([3], "int16"),
        default_tensor=tensor([7], "int16"),
        opset=4,
    )
    yield Row(
        ML + "LabelEncoder",
        [1, 2, 3],
        keys_tensor=tensor([1, 3], "int64"),
        values_floats=[1.0, 2.0],
        default_tensor=tensor([7], "float32"),
        opset=4,
    )
    yield Row(ML + "LabelEncoder", words(6), classes_strings=["a", "Bé"], opset=1)


TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")


def _numbers(count):
    return floats(count).tolist()


def _labels(count, prefix="classlabels_ints"):
    yield {prefix: list(range(count))}
    yield {prefix: [7, 3, 5][:count]}
    yield {"classlabels_strings": ["p", "q", "r"][:count]}


def _linear_models():
    x = floats(6, 3)
    for transform in TRANSFORMS:
        for rows, classes in ((3, 3), (2, 2), (1, 2)):
            for labels in _labels(classes):
                yield Row(
                    ML + "LinearClassifier",
                    x,
                    outputs=2,
                    coefficients=_numbers(rows * 3),
                    intercepts=_numbers(rows),
                    post_transform=transform,
                    **labels,
                )
        yield from (
            Row(
                ML + "LinearRegressor",
                x,
                coefficients=_numbers(3 * n),
                intercepts=_numbers(n),
                targets=n,
                post_transform=transform,
            )
            for n in (1, 2)
        )
    yield Row(ML + "LinearRegressor", x, coefficients=_numbers(3))
    yield Row(
        ML + "LinearClassifier",
        np.int64(x * 3),
        outputs=2,
        coefficients=_numbers(6),
        intercepts=_numbers(2),
        classlabels_ints=[0, 1],
        multi_class=1,
    )
    for kernel, transform in (
        *((k, "NONE") for k in ("LINEAR", "POLY", "RBF", "SIGMOID")),
        *(("RBF", t) for t in TRANSFORMS[1:]),
    ):
        shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "post_transform": transform}
        for one_class in (0, 1):
            yield Row(
                ML + "SVMRegressor",
                x,
                support_vectors=_numbers(12),
                coefficients=_numbers(4),
                n_supports=4,
                rho=[0.1],
                one_class=one_class,
                **shared,
            )
        for classes, has_odds in itertools.product((2, 3), (0, 1)):
            pairs = classes * (classes - 1) // 2
            odds = {"prob_a": [-1.5] * pairs, "prob_b": _numbers(pairs)} if has_odds else {}
            for labels in _labels(classes):
                yield Row(
                    ML + "SVMClassifier",
                    x,
                    outputs=2,
                    support_vectors=_numbers(6 * classes),
                    vectors_per_class=[2] * classes,
                    coefficients=_numbers(2 * classes * (classes - 1)),
                    rho=_numbers(pairs),
                    **shared,
                    **odds,
                    **labels,
                )
    plain = {"kernel_params": [0.0] * 3}
    yield Row(ML + "SVMRegressor", x, coefficients=_numbers(3), n_supports=0, rho=[0.1], **plain)
    yield Row(
        ML + "SVMClassifier",
        x,
        outputs=2,
        coefficients=_numbers(9),
        rho=_numbers(3),
        classlabels_ints=[0, 1, 2],
        **plain,
    )


def _trees():
    x = np.float32(RNG.integers(-1, 2, (24, 3)))
    gaps = np.where(RNG.random(x.shape) < 0.2, np.float32(NAN), x)
    modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]

    def forest(kind, ids, weights):
        """Three trees, each of two branches and three leaves."""
        leaves = list(itertools.product(range(3), (2, 3, 4), ids))
        return {
            "nodes_treeids": [n // 5 for n in range(15)],
            "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
            "nodes_featureids": RNG.integers(0, 3, 15).tolist(),
            "nodes_values": [0.0] * 15,
            "nodes_modes": [m for n in (0, 2, 4) for m in (*modes[n : n + 2], "LEAF", "LEAF", "LEAF")],
            "nodes_truenodeids": [1, 3, 0, 0, 0] * 3,
            "nodes_falsenodeids": [2, 4, 0, 0, 0] * 3,
            "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0],
            **{
                f"{kind}_{key}": list(c)
                for key, c in zip(("treeids", "nodeids", "ids"), zip(*leaves, strict=True), strict=True)
            },
            f"{kind}_weights": RNG.uniform(*weights, len(leaves)).tolist(),
        }

    for transform in TRANSFORMS:
        for how, n in itertools.product(("SUM", "AVERAGE", "MIN", "MAX"), (1, 2)):
            yield Row(
                ML + "TreeEnsembleRegressor",
                x,
                n_targets=n,
                aggregate_function=how,
                post_transform=transform,
                base_values=[0.05] * n,
                **forest("target", range(n), (0, 0.3)),
            )
        for (classes, ids), weights, has_base in itertools.product(
            ((3, 3), (2, 2), (2, 1)), ((0, 0.3), (-1, 1)), (0, 1)
        ):
            base = {"base_values": [0.05] * ids} if has_base else {}
            for labels in _labels(classes, "classlabels_int64s"):
                yield Row(
                    ML + "TreeEnsembleClassifier",
                    x,
                    outputs=2,
                    post_transform=transform,
                    **forest("class", range(ids), weights),
                    **labels,
                    **base,
                )
    for y in (gaps, x.astype(np.float64)):
        yield Row(ML + "TreeEnsembleRegressor", y, n_targets=1, **forest("target", [0], (-1, 1)))
        yield Row(
            ML + "TreeEnsembleClassifier",
            y,
            outputs=2,
            classlabels_int64s=[0, 1, 2],
            **forest("class", range(3), (-1, 1)),
        )
    for how, transform, y, n in (
        *((h, 0, y, n) for h in range(4) for y in (x, gaps) for n in (1, 2)),
        *((1, t, x, 2) for t in range(1, 5)),
    ):
        yield Row(
            ML + "TreeEnsemble",
            y,
            opset=5,
            n_targets=n,
            aggregate_function=how,
            post_transform=transform,
            tree_roots=[0, 2, 4],
            nodes_modes=tensor(range(6), "uint8"),
            nodes_featureids=[0, 1, 2, 0, 1, 2],
            nodes_splits=tensor([0] * 6, "float32"),
            nodes_truenodeids=[1, 0, 3, 3, 5, 6],
            nodes_trueleafs=[0, 1] * 3,
            nodes_falsenodeids=[1, 2, 4, 5, 7, 8],
            nodes_falseleafs=[1] * 6,
            nodes_missing_value_tracks_true=[1, 0, 0, 1, 1, 0],
            leaf_targetids=[k % n for k in range(9)],
            leaf_weights=tensor(RNG.uniform(0.01, 0.3, 9), "float32"),
        )


ROWS = [
    *_on_strings(),
    *_casts(),
    *_on_numbers(),
    *_placed(),
    *_preprocessing(),
    *_linear_models(),
    *_trees(),
]
