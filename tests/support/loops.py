"""Loops whose sizes follow the data or the trips, written as PyTorch's scripted exports write them.

Each takes `x` [T, B, 4] and `lens` [B]. Its body gets the trip `t`, that step `x_t`, and `live`, the rows
that have not ended.
"""

import numpy as np

from support.graphs import parse_model

_RANDOM = np.random.default_rng(0)
_CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "four": 4,
    "last": -1,
    "before_last": -2,
    "yes": True,
    "at0": [0],
    "at1": [1],
    "at2": [2],
    "flat": [-1],
    "end": [2**63 - 1],
    "never": 2**63 - 1,
    "half": np.float32(0.5),
    "nought": np.float32(0),
    "tiny": np.float32(1e-3),
    "W": _RANDOM.normal(size=(4, 4)).astype(np.float32),
    **{name: _RANDOM.normal(size=(1, 16, 4)).astype(np.float32) for name in ("LW", "LR")},
}


def loop_model(body, *, first="h0", before="", after="y = Identity(final)", trips="T", more=()):
    """The body makes `next` from `h`, and may set `on`. Each of `more` carries is `name = first value`."""
    names, firsts = ([carry.split(" = ")[side] for carry in more] for side in (0, 1))
    listed = lambda pattern, items: "".join(pattern.format(x) for x in items)  # noqa: E731
    steps = "x_t = Gather(x, t)  live = Less(t, lens)" if trips == "T" else ""
    return parse_model(
        f"""g (float[T, B, 4] x, int64[B] lens) => (float[] y) {{
            shape = Shape(x)  T = Gather(shape, zero)  h0 = Gather(x, zero)
            {before}
            final{listed(", final_{}", names)} = Loop({trips}, yes, {first}{listed(", {}", firsts)})
                <body = b (int64 t, bool go, h{listed(", {}", names)})
                    => (bool on, next{listed(", next_{}", names)}) {{
                {steps}
                {body}
                {"" if " on = " in body else "on = Identity(go)"}
            }}>
            {after}
        }}""",
        _CONSTANTS,
    )


def list_model(body, *, before="l0 = SequenceConstruct(h0)", after="", **options):
    """The carry `h` is a list, which is stacked after the loop."""
    after = after or "y = ConcatFromSequence<axis=0, new_axis=1>(final)"
    return loop_model(body, first="l0", before=before, after=after, **options)


def feeds(steps=5, lens=(3, 0, 1, 4), seed=0):
    x = np.random.default_rng(seed).normal(size=(steps, len(lens), 4)).astype(np.float32)
    return {"x": x, "lens": np.array(lens)}


def branch(result, condition, then, otherwise):
    """Each arm is the text of some nodes, which give `out`."""
    arms = [
        f"{name} () => ({result}_{name}) {{ {text.replace('out =', f'{result}_{name} =')} }}"
        for name, text in (("a", then), ("b", otherwise))
    ]
    return f"{result} = If({condition}) <then_branch = {arms[0]}, else_branch = {arms[1]}>"


ROWS = "nz = NonZero(live)  at = Transpose(nz)  rows = GatherND(h, at)  x_rows = GatherND(x_t, at)"
INDEX = "idx = Reshape(at, flat)  sizes = Shape(idx)  n = Gather(sizes, zero)  some = Greater(n, zero)"
CELL = "p = MatMul(rows, W)  s = Add(p, x_rows)  new = Tanh(s)"
STEP = "p = MatMul(previous, W)  s = Add(p, x_t)  new = Tanh(s)  next = SequenceInsert(h, new)"
HALVE = """previous = SequenceAt(h, last)  new = Mul(previous, half)  next = SequenceInsert(h, new)
    size = Abs(new)  most = ReduceMax<keepdims=0>(size)  on = Greater(most, tiny)"""

#: Loops over the rows or elements that a mask picks.
MASKED = {
    "masked-assignment": loop_model(f"""{ROWS} {CELL}
        column = Unsqueeze(live, at1)  whole = Shape(h)  wide = Expand(column, whole)
        wide_nz = NonZero(wide)  places = Transpose(wide_nz)  count = Shape<end=1>(places)
        values = Reshape(new, flat)  used = Slice(values, at0, count)  next = ScatterND(h, places, used)"""),
    "lstm-if-any-row": loop_model(f"""{ROWS} {INDEX}
        {
        branch(
            "next",
            "some",
            '''xs = Unsqueeze(x_rows, at0)  hs = Unsqueeze(rows, at0)
            ys, h1 = LSTM<hidden_size=4>(xs, LW, LR, , , hs)  new = Squeeze(h1, at0)
            out = ScatterND(h, at, new)''',
            "out = Identity(h)",
        )
    }"""),
    "reductions-over-rows": loop_model("""rows = Compress<axis=0>(x_t, live)  across = Transpose(rows)
        gram = MatMul(across, rows)  soft = Softmax<axis=0>(rows)  total = ReduceSum(soft, at0)
        peak = ReduceMax<axes=[0]>(rows)  kept = Max(peak, total)  p = MatMul(h, gram)
        s = Add(p, kept)  next = Tanh(s)"""),
    "mask-of-a-mask": loop_model(f"""{ROWS} {INDEX} {CELL}
        first = Gather<axis=1>(new, zero)  good = Greater(first, nought)  kept = Compress<axis=0>(new, good)
        good_nz = NonZero(good)  good_at = Transpose(good_nz)  chosen = GatherND(idx, good_at)
        places = Unsqueeze(chosen, at1)  next = ScatterND(h, places, kept)"""),
    "elements": loop_model("""mask = Greater(x_t, nought)  nz = NonZero(mask)  at = Transpose(nz)
        old = GatherND(h, at)  added = GatherND(x_t, at)  new = Add(old, added)
        put = ScatterND(h, at, new)  next = Sub(put, h)"""),
    "first-rows": loop_model("""ones = Cast<to=7>(live)  n = ReduceSum(ones)
        rows = Slice(h, at0, n)  x_rows = Slice(x_t, at0, n)  rest = Slice(h, n, end)
        p = MatMul(rows, W)  s = Add(p, x_rows)  new = Tanh(s)  next = Concat<axis=0>(new, rest)"""),
    "read-after-update": loop_model(
        f"""{ROWS} {CELL}  next = ScatterND(h, at, new)
        change = Sub(next, h)  next_sum = Add(sum, change)""",
        more=["sum = h0"],
        after="y = Mul(final, final_sum)",
    ),
}

#: Loops that read a list, or a tensor, that they append to, and whose trips settle its length.
COUNTED = {
    "last": list_model(f"previous = SequenceAt(h, last)  {STEP}"),
    "last-two-and-by-length": list_model(
        f"""n = SequenceLength(h)  place = Sub(n, one)  a = SequenceAt(h, place)
        b = SequenceAt(h, before_last)  previous = Sub(a, b)  {STEP}""",
        before="ones = Exp(h0)  l0 = SequenceConstruct(ones, h0)",
    ),
    "any-entry": list_model(
        f"""place = Div(t, two)  previous = SequenceAt(h, place)  {STEP}
        size = SequenceLength(next)  drawn = Gather(lens, zero)  other = Mod(drawn, size)
        entry = SequenceAt(next, other)  next_sum = Add(sum, entry)""",
        more=["sum = h0"],
        after="all = ConcatFromSequence<axis=0, new_axis=1>(final)  y = Add(all, final_sum)",
    ),
    "starts-empty": list_model(
        f"""n = SequenceLength(h)  some = Greater(n, zero)
        {branch("previous", "some", "out = SequenceAt(h, last)", "out = Identity(h0)")}  {STEP}""",
        before="l0 = SequenceEmpty()",
    ),
    "attends-to-two-lists": list_model(
        f"""next_keys = SequenceInsert(keys, x_t)  all_keys = ConcatFromSequence<axis=1, new_axis=1>(keys)
        values = ConcatFromSequence<axis=1, new_axis=1>(h)  query = Unsqueeze(x_t, at1)
        turned = Transpose<perm=[0, 2, 1]>(all_keys)  scores = MatMul(query, turned)
        weights = Softmax(scores)  mixed = MatMul(weights, values)  previous = Squeeze(mixed, at1)  {STEP}""",
        more=["keys = l0"],
    ),
    "nested": list_model("""next = Loop(two, yes, h)
        <body = c (int64 k, bool more, g) => (bool still, longer) {
            place = Div(t, two)  old = SequenceAt(g, place)  previous = SequenceAt(g, last)
            s = Add(old, previous)  u = Mul(s, x_t)  new = Tanh(u)  longer = SequenceInsert(g, new)
            still = Identity(more)
        }>"""),
    "tensor-that-grows": loop_model(
        """previous = Gather<axis=1>(h, last)  mean = ReduceMean<axes=[1], keepdims=0>(h)
        s = Mul(previous, mean)  u = Add(s, x_t)  v = Tanh(u)  new = Unsqueeze(v, at1)
        next = Concat<axis=1>(h, new)""",
        first="start",
        before="start = Unsqueeze(h0, at1)",
    ),
}

#: Loops that give as many entries as the data decides.
OPEN_ENDED = {
    "until-small": list_model(HALVE, trips="never"),
    "appends-sometimes": list_model(
        f"""next = Loop(never, yes, h) <body = c (int64 k, bool more, g) => (bool still, longer) {{
            previous = SequenceAt(g, last)  s = Add(previous, x_t)  p = MatMul(s, W)  new = Tanh(p)
            mean = ReduceMean<keepdims=0>(new)  emits = Greater(mean, nought)  few = Less(k, two)
            still = And(emits, few)
            {branch("longer", "emits", "out = SequenceInsert(g, new)", "out = Identity(g)")}
        }}>""",
        after="y = ConcatFromSequence<axis=1>(final)",
    ),
    "a-list-in-each-trip": list_model(
        """start = SequenceConstruct(x_t)
        halves = Loop(never, yes, start) <body = c (int64 k, bool more, g) => (bool still, longer) {
            previous = SequenceAt(g, last)  new = Mul(previous, half)  longer = SequenceInsert(g, new)
            square = Mul(new, new)  most = ReduceMax<keepdims=0>(square)  tinier = Pow(tiny, four)
            still = Greater(most, tinier)
        }>
        all = ConcatFromSequence<axis=0, new_axis=1>(halves)  mean = ReduceMean<axes=[0], keepdims=0>(all)
        next = SequenceInsert(h, mean)"""
    ),
    "drops-finished-rows": loop_model(
        """ends = Gather(lens, rows)  keep = Less(t, ends)  x_rows = Gather(x_t, rows)
        s = Add(h, x_rows)  new = Tanh(s)  places = Unsqueeze(rows, at1)
        next_all = ScatterND(all, places, new)
        kept = Cast<to=7>(keep)  count = ReduceSum<keepdims=0>(kept)  size = Size(keep)
        some = Less(count, size)
        next, next_rows = If(some) <
            then_branch = a () => (a1, a2) { a1 = Compress<axis=0>(new, keep)  a2 = Compress(rows, keep) },
            else_branch = c () => (c1, c2) { c1 = Identity(new)  c2 = Identity(rows) }>""",
        before="B = Gather(shape, one)  numbers = Range(zero, B, one)",
        more=["rows = numbers", "all = h0"],
        after="y = Concat<axis=0>(final_all, final)",
    ),
    "collects-live-rows": loop_model("rows = Compress<axis=0>(x_t, live)  next = Concat<axis=0>(h, rows)"),
}

_JOINED = "y = ConcatFromSequence<axis=0>(final)"
_PICKED = """rows = Compress<axis=0>(x_t, live)  total = ReduceSum(previous, at0)  p = MatMul(total, W)
    s = Add(rows, p)  new = Tanh(s)"""

#: Loops over lists whose entries differ in size along one axis.
UNEVEN = {
    "reads-its-last-rows": list_model(
        f"previous = SequenceAt(h, last)  {_PICKED}  next = SequenceInsert(h, new)", after=_JOINED
    ),
    "appends-columns-sometimes": list_model(
        f"""{ROWS} {INDEX}  columns = Transpose(x_rows)
        {branch("next", "some", "out = SequenceInsert(h, columns)", "out = Identity(h)")}""".replace(
            "rows = GatherND(h, at)", ""
        ),
        before="start = Transpose(h0)  l0 = SequenceConstruct(start)",
        after="y = ConcatFromSequence<axis=-1>(final)",
    ),
    "starts-empty-and-reads-what-it-added": list_model(
        """rows = Compress<axis=0>(x_t, live)  next = SequenceInsert(h, rows)  place = Div(t, two)
        entry = SequenceAt(next, place)  all = ConcatFromSequence<axis=0>(next)  total = ReduceSum(entry, at0)
        whole = ReduceSum(all, at0)  both = Mul(total, whole)  next_sum = Add(sum, both)""",
        before="l0 = SequenceEmpty()",
        more=["sum = h0"],
        after="second = SequenceAt(final, one)  y = Concat<axis=0>(second, final_sum)",
    ),
    "starts-unequal-and-grows-inside": list_model(
        f"""next = Loop(two, yes, h) <body = c (int64 k, bool more, g) => (bool still, longer) {{
            previous = SequenceAt(g, t)  {_PICKED}  longer = SequenceInsert(g, new)  still = Identity(more)
        }}>""",
        before="row = Slice(h0, at0, at1)  l0 = SequenceConstruct(row, h0)",
        after=_JOINED,
    ),
    "reads-a-split": loop_model(
        """entry = SequenceAt(parts, t)  total = ReduceSum<keepdims=0>(entry, at1)  p = MatMul(h, W)
        s = Add(p, total)  next = Tanh(s)""",
        before="""steps = Range(zero, T, one)  column = Unsqueeze(steps, at1)  within = Less(column, lens)
        ones = Cast<to=7>(within)  sizes = ReduceSum<keepdims=0>(ones, at1)  all = Flatten<axis=2>(x)
        chosen = Reshape(within, flat)  rows = Compress<axis=0>(all, chosen)  columns = Transpose(rows)
        parts = SplitToSequence<axis=1>(columns, sizes)""",
    ),
}
