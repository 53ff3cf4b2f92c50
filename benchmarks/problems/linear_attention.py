"""One `LinearAttention` node with states in and out: its file, seeded feeds, and the right answer."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from recurro.bench.agreement import Arrays

#: The standard domain, and ONNX Runtime's own, each with the first version that has the op.
OPSETS = {"": 27, "com.microsoft": 1}


@dataclass(frozen=True)
class AttentionProblem:
    """`decay` says whether a gated rule has a gate for each "head" or for each key "channel"."""

    rule: str
    decay: str
    batch: int
    steps: int
    heads: int
    size: int

    @property
    def name(self) -> str:
        parts = (self.rule, self.decay, f"{self.batch}x{self.steps}x{self.heads}x{self.size}")
        return "-".join(filter(None, parts))

    @property
    def flops(self) -> int:
        """Those of the products with the state, which neither a step nor a chunk can do without."""
        return 2 * (2 + ("delta" in self.rule)) * self.batch * self.steps * self.heads * self.size**2

    def feeds(self) -> Arrays:
        random, (batch, steps, heads, size) = np.random.default_rng(0), self._sizes
        query, key, value = random.standard_normal((3, batch, steps, heads, size))
        feeds = {"query": query, "key": key / np.linalg.norm(key, axis=-1, keepdims=True), "value": value}
        if self.decay:
            feeds["decay"] = -random.random((batch, steps, heads, size if self.decay == "channel" else 1)) / 4
        if "delta" in self.rule:
            feeds["beta"] = random.random((batch, steps, heads))
        feeds = {name: x.reshape(batch, steps, -1) for name, x in feeds.items()}
        feeds["past_state"] = random.standard_normal((batch, heads, size, size))
        return {name: x.astype(np.float32) for name, x in feeds.items()}

    def source(self, domain: str) -> bytes:
        feeds = self.feeds()
        names = [x * (x in feeds) for x in ("query", "key", "value", "past_state", "decay", "beta")]
        outputs = {"output": feeds["value"], "present_state": feeds["past_state"]}
        node = helper.make_node(
            "LinearAttention",
            names,
            list(outputs),
            domain=domain,
            update_rule=self.rule,
            q_num_heads=self.heads,
            kv_num_heads=self.heads,
        )
        ports = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in side.items()]
            for side in (feeds, outputs)
        )
        opsets = {"": 21, domain: OPSETS[domain]}
        model = helper.make_model(
            helper.make_graph([node], self.name, next(ports), next(ports)),
            opset_imports=[helper.make_opsetid(*x) for x in opsets.items()],
            ir_version=10,
        )
        return bytes(model.SerializeToString())

    def answer(self) -> Arrays:
        """From a loop in float64."""
        feeds, (batch, steps, heads, size) = self.feeds(), self._sizes
        state, outputs = feeds["past_state"].astype(np.float64), []
        for t in range(steps):
            x = {name: x[:, t].reshape(batch, heads, 1, -1) for name, x in feeds.items() if x.ndim == 3}
            if self.decay:
                state = np.exp(x["decay"].swapaxes(2, 3), dtype=np.float64) * state
            update = x["beta"] * (x["value"] - x["key"] @ state) if "beta" in x else x["value"]
            state += x["key"].swapaxes(2, 3) * update
            outputs.append((x["query"] @ state).reshape(batch, -1) / size**0.5)
        return {"output": np.stack(outputs, 1).astype(np.float32), "present_state": state.astype(np.float32)}

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        return self.batch, self.steps, self.heads, self.size
