"""The fallback's entries for the domain ai.onnx.ml."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurro.frontends.onnx.fallback_ops.entries import Reference, allow_as_they_are, allowed, refuse_if
from recurro.ir.dtype import Array

ML = "ai.onnx.ml."
#: For each kind of label: its dtype, and the name and the default of the attribute for an unknown key.
_LABELS = {
    "floats": (np.float32, "default_float", -0.0),
    "int64s": (np.int64, "default_int64", -1),
    "strings": (object, "default_string", "_Unused"),
}

allow_as_they_are(ML + "ArrayFeatureExtractor", ML + "Binarizer", ML + "Imputer")


@allowed(ML + "Scaler", ML + "SVMRegressor")
def _on_floats(reference: Reference, x: Array, **_: Any) -> list[Array]:
    return [y.astype(np.float32) for y in reference(x if x.dtype.kind == "f" else x.astype(np.float32))]


@allowed(ML + "Normalizer")
def _normalise(_: Reference, x: Array, *, norm: str = "MAX") -> list[Array]:
    x = x.astype(np.float32)
    order = {"MAX": None, "L1": 1, "L2": 2}[norm]
    size = np.linalg.norm(x, order, -1, keepdims=True) if order else x.max(-1, keepdims=True)
    return [x / np.where(size == 0, 1, size)]


@allowed(ML + "FeatureVectorizer")
def _join(reference: Reference, *parts: Array, **_: Any) -> list[Array]:
    return reference(*(np.atleast_2d(x).astype(np.float32) for x in parts))


@allowed(ML + "OneHotEncoder")
def _one_hot(reference: Reference, x: Array, **_: Any) -> list[Array]:
    return reference(x if x.dtype == object else x.astype(np.int64))


@allowed(ML + "LabelEncoder")
def _encode(_: Reference, x: Array, **attributes: Any) -> list[Array]:
    """Of keys that repeat, the first counts."""
    refuse_if(not any(name.startswith("keys_") for name in attributes), "the form of opset 1")
    keys, values = (_labels(attributes, side) for side in ("keys", "values"))
    refuse_if(keys.dtype.kind == "f" and np.isnan(keys).any() and np.isnan(x).any(), "a key that is NaN")
    name, default = next((spec[1:] for spec in _LABELS.values() if spec[0] == values.dtype), ("", -1))
    default = np.asarray(attributes.get("default_tensor", attributes.get(name, default))).item()
    table = dict(zip(keys[::-1].tolist(), values[::-1].tolist(), strict=True))
    return [np.array([table.get(key, default) for key in x.ravel().tolist()], values.dtype).reshape(x.shape)]


@allowed(ML + "LinearRegressor")
def _regress(
    reference: Reference, x: Array, *, intercepts: Sequence[float] = (0.0,), **_: Any
) -> list[Array]:
    return reference(x.astype(np.float32), intercepts=intercepts)


@allowed(ML + "LinearClassifier")
def _linear_classes(
    reference: Reference,
    x: Array,
    *,
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    **_: Any,
) -> list[Array]:
    refuse_if(post_transform == "PROBIT", "PROBIT")
    refuse_if(len(intercepts) < 2 and post_transform != "LOGISTIC", "one score without LOGISTIC")
    refuse_if(not intercepts, "a node without intercepts")
    return reference(x.astype(np.float32))


@allowed(ML + "SVMClassifier")
def _support_vector_classes(
    reference: Reference,
    x: Array,
    *,
    prob_a: Sequence[float] = (),
    post_transform: str = "NONE",
    **given: Any,
) -> list[Array]:
    refuse_if(len(prob_a) > 1, "the probabilities of more than two classes")
    refuse_if(post_transform == "PROBIT", "PROBIT")
    if _classes(given) < 3:
        refuse_if(not prob_a and "SOFTMAX" in post_transform, "SOFTMAX of two classes")
        refuse_if("classlabels_strings" in given, "two classes that are strings")
        refuse_if(min(given["coefficients"]) >= 0, "two classes with no negative coefficient")
    return reference(x.astype(np.float32))


@allowed(ML + "TreeEnsembleRegressor")
def _tree_values(reference: Reference, x: Array, *, nodes_modes: Sequence[str], **_: Any) -> list[Array]:
    refuse_if("BRANCH_NEQ" in nodes_modes and np.isnan(x).any(), "BRANCH_NEQ on NaN")
    return [y.astype(np.float32) if y.dtype.kind == "f" else y for y in reference(x)]


@allowed(ML + "TreeEnsembleClassifier")
def _tree_classes(
    reference: Reference, x: Array, *, post_transform: str = "NONE", **given: Any
) -> list[Array]:
    """Two classes are taken as converters write them: as one probability, or as one logit."""
    refuse_if(post_transform == "PROBIT", "PROBIT")
    scored, is_signed = set(given["class_ids"]), min(given.get("class_weights", [-1])) < 0
    if _classes(given) < 3:
        is_usual = len(scored) == 1 and post_transform == ("LOGISTIC" if is_signed else "NONE")
        refuse_if(not is_usual, "two classes, unless they have one probability or one logit")
    else:
        refuse_if(len(scored) < _classes(given), "a class that no leaf scores")
    return _tree_values(reference, x, **given)


@allowed(ML + "TreeEnsemble")
def _trees(
    reference: Reference,
    x: Array,
    *,
    aggregate_function: int = 1,
    post_transform: int = 0,
    n_targets: int = 1,
    **_: Any,
) -> list[Array]:
    refuse_if(post_transform, "a post_transform")
    refuse_if(aggregate_function > 1 and n_targets > 1, "the least or greatest of several targets")
    return reference(x)


def _labels(attributes: Mapping[str, Any], side: str) -> Array:
    for kind, (dtype, _, _) in _LABELS.items():
        if (listed := attributes.get(f"{side}_{kind}")) is not None:
            return np.array(listed, dtype)
    return np.asarray(attributes[f"{side}_tensor"])


def _classes(attributes: Mapping[str, Any]) -> int:
    return max(len(labels) for name, labels in attributes.items() if name.startswith("classlabels_"))
