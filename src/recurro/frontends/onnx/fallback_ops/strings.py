"""The fallback's entries for ops on text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurro.frontends.onnx.fallback_ops.entries import Reference, allow_as_they_are, allowed, refuse_if
from recurro.ir.dtype import Array

allow_as_they_are("StringConcat")


@allowed("StringSplit")
def _split(_: Reference, x: Array, *, delimiter: str = "", maxsplit: int = -1) -> list[Array]:
    """Without a delimiter, runs of spaces split, and other white space does not."""

    def parts(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        if not (text := text.strip(" ")):
            return []
        return re.split(" +", text, maxsplit=max(maxsplit, 0)) if maxsplit else [text]

    rows = list(map(parts, x.flat))
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return [padded.reshape(*x.shape, width), np.array(list(map(len, rows)), np.int64).reshape(x.shape)]


@allowed("RegexFullMatch")
def _match(_: Reference, x: Array, *, pattern: str) -> list[Array]:
    """The pattern is RE2's. Python's means the same, with classes of ASCII alone, but for these forms."""
    texts = "\0".join([*x.flat, ""])
    refuse_if("[:" in pattern or "{," in pattern, "a pattern with [: or {,")
    refuse_if(
        re.search(r"\(\?\w*i", pattern) and not (pattern + texts).isascii(), "ignoring case beyond ASCII"
    )
    refuse_if(r"\s" in pattern.lower() and "\v" in texts, r"\s and a vertical tab")
    refuse_if(re.search(r"\$.", pattern, re.DOTALL) and "\n\0" in texts, "$ and a text that ends a line")
    matcher = re.compile(pattern, re.ASCII)
    return [np.array([matcher.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)]


@allowed("StringNormalizer")
def _normalise(
    _: Reference,
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> list[Array]:
    """The evaluator would strip accents, drop words inside an element, and set the process's locale."""
    refuse_if(locale[:2] in ("tr", "az", "C", "PO"), f"the locale {locale!r}")
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ValueError(f"expected shape [C] or [1, C], got {list(x.shape)}")

    def changed(text: str, action: str) -> str:
        if action == "NONE":
            return text
        change = {"LOWER": str.lower, "UPPER": str.upper}[action]
        return "".join(new if len(new := change(letter)) == 1 else letter for letter in text)

    compared = "NONE" if is_case_sensitive else "LOWER"
    stops = {changed(word, compared) for word in stopwords}
    kept = [changed(text, case_change_action) for text in x.flat if changed(text, compared) not in stops]
    return [np.array(kept or [""], object).reshape(*x.shape[:-1], -1)]


@allowed("TfIdfVectorizer")
def _n_grams(
    reference: Reference,
    x: Array,
    *,
    mode: str,
    ngram_indexes: Sequence[int],
    weights: Sequence[float] = (1,),
    **_: Any,
) -> list[Array]:
    """A weight goes with a place in the pool, where the evaluator takes it by the place in the output."""
    (counts,) = reference(x, mode="TF")
    if mode == "TF":
        return [counts]
    placed = np.ones(counts.shape[-1], np.float32)
    placed[list(ngram_indexes)] = weights
    return [{"IDF": counts > 0, "TFIDF": counts}[mode] * placed]
