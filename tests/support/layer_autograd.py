"""The layer primitive's equations in PyTorch, one step at a time, so that autograd gives the right
gradients."""

import torch

FUNCTIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}


def run_layers(options, weights, x, states, lengths=None, attention=None):
    """y and the final states. `options` has the attributes of a `recurro.RNN`."""
    turns = {"l2r": [False], "r2l": [True]}.get(options.direction, [False, True])
    inputs, finals = [x] * len(turns), []
    for layer in range(options.layers):
        outputs = []
        for n, backwards in enumerate(turns):
            suffix = f"_l{layer}{'_reverse' * n}"
            own = {name.removesuffix(suffix): w for name, w in weights.items() if name.endswith(suffix)}
            first = [state[layer * len(turns) + n] for state in states]
            y, last = _direction(options, own, inputs[n], first, lengths, attention, backwards)
            outputs.append(y)
            finals.append(last)
        merged = sum(outputs) if options.direction == "bi_sum" else torch.cat(outputs, -1)
        inputs = outputs if options.stacking == "towers" else [merged] * len(turns)
    return merged, tuple(torch.stack(each) for each in zip(*finals, strict=True))


def _direction(options, p, x, state, lengths, attention, backwards):
    ys = [None] * len(x)
    for t in reversed(range(len(x))) if backwards else range(len(x)):
        live = torch.ones(x.shape[1], 1, dtype=torch.bool) if lengths is None else (t < lengths)[:, None]
        a = None if attention is None else torch.where(live, attention[t][:, None], 0)
        new = _step(options, p, torch.where(live, x[t], 0), state, a)
        state = [torch.where(live, after, before) for after, before in zip(new, state, strict=True)]
        ys[t] = torch.where(live, new[0], 0)
    return torch.stack(ys) if ys else x.new_zeros((0, *state[0].shape)), state


def _step(options, p, x, state, attention):
    def activate(position, name, value):
        return value * options.test_scales[position] if options.test_scales else FUNCTIONS[name](value)

    h, size = state[0], options.hidden_size
    from_x = x @ p["weight_ih"].T + p.get("bias_ih", 0)
    from_h = h @ p["weight_hh"].T + p.get("bias_hh", 0)
    if options.cell == "rnn":
        return [activate(0, options.activation, from_x + from_h)]
    if options.cell == "lstm":
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        pi, pf, po = p["weight_peephole"].chunk(3) if options.peepholes else (0, 0, 0)
        c = state[1]
        c = activate(1, "sigmoid", f + pf * c) * c + activate(0, "sigmoid", i + pi * c) * activate(
            2, "tanh", g
        )
        h = activate(3, "sigmoid", o + po * c) * activate(4, "tanh", c)
        return [h @ p["weight_hr"].T if options.projection_size else h, c]
    (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, -1), from_h.chunk(3, -1)
    r, z = activate(0, "sigmoid", xr + hr), activate(1, "sigmoid", xz + hz)
    if options.linear_before_reset:
        gated = r * hn
    else:
        gated = (r * h) @ p["weight_hh"][2 * size :].T + (p["bias_hh"][2 * size :] if options.bias else 0)
    z = z if attention is None else (1 - attention) * z
    return [z * h + (1 - z) * activate(2, "tanh", xn + gated)]
