"""Whatever a model does with its state, `push_many` and a pool give what ONNX Runtime does in a loop."""

import numpy as np
import pytest

import recurro
from support.graphs import parse_model

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
STREAMS, FRAMES = 3, 110


def random(*shape):
    return RNG.uniform(-0.5, 0.5, shape).astype("f")


#: The frame is x and the result y. The output for the state s is sn.
MODELS = {
    "an LSTM between constant shapes": (
        """(float[1,20] x, float[1,1,12] h, float[1,1,12] c)
            => (float[1,3] y, float[1,1,12] hn, float[1,1,12] cn) {
            step = Reshape(x, one_step)
            steps, hn, cn = LSTM <hidden_size = 12> (step, W, R, "", "", h, c)
            row = Reshape(steps, one_row)
            logits = Gemm(row, V)
            y = Softmax(logits)
        }""",
        {
            "one_step": [1, 1, 20],
            "one_row": [1, -1],
            "W": random(1, 48, 20),
            "R": random(1, 48, 12),
            "V": random(12, 3),
        },
    ),
    "a GRU of several steps and two directions": (
        """(float[3,2,5] x, float[2,2,7] h) => (float[3,2,2,7] y, float[2,2,7] hn) {
            y, hn = GRU <hidden_size = 7, direction = "bidirectional"> (x, W, R, "", "", h)
        }""",
        {"W": random(2, 21, 5), "R": random(2, 21, 7)},
    ),
    "a counter that chooses a branch": (
        """(float[1,6] x, float[1,6] h, int64 n) => (float[1,6] y, float[1,6] hn, int64 nn) {
            phase = Mod(n, three)
            restarts = Less(phase, one)
            hn = If(restarts) <then_branch = a () => (float[1,6] p) { p = MatMul(x, W) },
                               else_branch = b () => (float[1,6] q) { q = Add(h, x) }>
            nn = Add(n, one)
            y = Tanh(hn)
        }""",
        {"one": 1, "three": 3, "W": random(6, 6)},
    ),
    "a GRU that runs only on loud frames": (
        """(float[1,1,6] x, float[1,1,6] h) => (float[1,1,6] y, float[1,1,6] hn) {
            level = ReduceSum <keepdims = 0> (x)
            loud = Greater(level, zero)
            hn = If(loud) <
                then_branch = a () => (float[1,1,6] p) { s, p = GRU <hidden_size = 6> (x, W, R, "", "", h) },
                else_branch = b () => (float[1,1,6] q) { q = Identity(h) }>
            y = Neg(hn)
        }""",
        {"zero": np.float32(0), "W": random(1, 18, 6), "R": random(1, 18, 6)},
    ),
    "a token that is fed back": (
        """(float[1,4] x, int64[1] t, float[1,4] h) => (int64[1] y, int64[1] tn, float[1,4] hn) {
            embedded = Gather(E, t)
            total = Sum(embedded, x, h)
            hn = Tanh(total)
            logits = MatMul(hn, V)
            tn = ArgMax <axis = 1, keepdims = 0> (logits)
            y = Identity(tn)
        }""",
        {"E": random(9, 4), "V": random(4, 9)},
    ),
    "flags": (
        """(float[2] x, bool[2] b) => (float[2] y, bool[2] bn) {
            positive = Greater(x, zero)
            bn = Xor(b, positive)
            y = Where(b, x, zero)
        }""",
        {"zero": np.float32(0)},
    ),
    "the overlap of a transposed convolution": (
        """(float[1,4,2] x, float[1,1,4] h) => (float[1,1,8] y, float[1,1,4] hn) {
            wide = ConvTranspose <strides = [4]> (x, W)
            earlier = Pad(h, pads)
            total = Add(wide, earlier)
            y, hn = Split <axis = 2> (total, sizes)
        }""",
        {"W": random(4, 1, 8), "pads": [0, 0, 0, 0, 0, 8], "sizes": [8, 4]},
    ),
    "the keys of a sliding attention": (
        """(float[1,1,8] x, float[1,5,8] k) => (float[1,1,8] y, float[1,5,8] kn) {
            key = MatMul(x, W)
            keys = Concat <axis = 1> (k, key)
            turned = Transpose <perm = [0, 2, 1]> (keys)
            scores = MatMul(x, turned)
            shares = Softmax(scores)
            y = MatMul(shares, keys)
            kn = Slice(keys, one, end, one)
        }""",
        {"W": random(8, 8), "one": [1], "end": [99]},
    ),
    "scales that each frame sets": (
        """(float[1,8] x, float[1,8] h) => (float[1,8] y, float[1,8] hn) {
            bytes, scale, zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(bytes, W, zero)
            floats = Cast <to = 1> (sums)
            hn = Mul(floats, scale)
            y = Sub(hn, h)
        }""",
        {"W": np.int8(random(8, 8) * 60)},
    ),
}


def looped(proto, model, pairs, frames):
    session, outputs = pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString()), []
    state = {x.name: np.zeros(x.shape, x.dtype) for x in model.inputs[1:]}
    for frame in frames:
        y, *following = session.run(["y", *pairs], state | {"x": frame})
        state = dict(zip(pairs.values(), following, strict=True))
        outputs.append(y)
    return outputs


@pytest.mark.parametrize("kind", MODELS)
def test_a_recording_and_a_pool_are_native_calls_with_the_loops_results(kind, native_device):
    proto, rng = parse_model(f"g {MODELS[kind][0]}", MODELS[kind][1]), np.random.default_rng(1)
    model = recurro.compile(proto, device=native_device)
    pairs = {f"{x.name}n": x.name for x in model.inputs[1:]}
    frames = rng.uniform(-0.5, 0.5, (STREAMS, FRAMES, *model.inputs[0].shape)).astype("f")
    want, stream = np.array([looped(proto, model, pairs, x) for x in frames]), model.stream(pairs)
    got = [stream.push_many({"x": part})["y"] for part in np.split(frames[0], [1, 3, 105])]
    np.testing.assert_allclose(np.concatenate(got), want[0], atol=1e-5, strict=True)

    pool, places = model.pool(STREAMS, pairs), np.zeros(STREAMS, int)
    ids = np.array([pool.open() for _ in range(STREAMS)])
    for _ in range(30):
        chosen = rng.permutation(STREAMS)[: rng.integers(1, STREAMS + 1)]
        got = pool.push(ids[chosen], {"x": frames[chosen, places[chosen]]})["y"]
        np.testing.assert_allclose(got, want[chosen, places[chosen]], atol=1e-5, strict=True)
        places[chosen] += 1
