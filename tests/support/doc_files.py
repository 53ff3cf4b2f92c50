"""Small stand-ins for the files that the manual's examples name, with the same inputs and outputs."""

import numpy as np
import onnx

from support.graphs import parse_model

_VAD = """vad (float[batch, samples] input, float[2, batch, 128] state, int64 sr)
    => (float[batch, 1] output, float[2, batch, 128] stateN) {
    latest = Slice(input, tail, end, one)
    x = Unsqueeze(latest, zero)
    h, c = Split(state)
    steps, hN, cN = LSTM <hidden_size = 128> (x, W, R, "", "", h, c)
    stateN = Concat <axis = 0> (hN, cN)
    last = Squeeze(hN, zero)
    logit = MatMul(last, head)
    wide = Equal(sr, rate)
    output = If(wide) <then_branch = a () => (float[batch, 1] p) { p = Sigmoid(logit) },
                       else_branch = b () => (float[batch, 1] q) { q = HardSigmoid(logit) }>
}"""
_NET = """net (float[T, B, 64] x) => (float[T, B, 8] y) {
    steps = LSTM <hidden_size = 32> (x, W, R)
    h = Squeeze(steps, one)
    y = MatMul(h, head)
}"""
_DENOISER = """gtcrn (float[1, 8] mix, float[1, 8] conv_cache, float[1, 8] tra_cache, float[1, 8] inter_cache)
    => (float[1, 8] enh, float[1, 8] conv_cache_out, float[1, 8] tra_cache_out, float[1, 8] inter_cache_out) {
    conv_cache_out = Add(mix, conv_cache)
    tra_cache_out = Max(mix, tra_cache)
    inter_cache_out = Min(mix, inter_cache)
    enh = Sum(conv_cache_out, tra_cache_out, inter_cache_out)
}"""


def write_files(folder):
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.uniform(-0.2, 0.2, shape).astype(np.float32)

    def weights(inputs, hidden, outputs):
        gates = {"W": random(1, 4 * hidden, inputs), "R": random(1, 4 * hidden, hidden)}
        return gates | {"head": random(hidden, outputs), "one": [1]}

    settings = {"tail": [-16], "end": [2**31], "zero": [0], "rate": 16000}
    for names, model in [
        (["vad", "silero_vad"], parse_model(_VAD, weights(16, 128, 1) | settings)),
        (["net", "model"], parse_model(_NET, weights(64, 32, 8))),
        (["gtcrn"], parse_model(_DENOISER)),
    ]:
        for name in names:
            onnx.save(model, folder / f"{name}.onnx")
    np.savez(folder / "frame.npz", input=random(1, 576), state=random(2, 1, 128), sr=16000)
    np.savez(folder / "inputs.npz", x=random(20, 1, 64))
