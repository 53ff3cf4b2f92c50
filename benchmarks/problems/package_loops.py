"""Models from other people's packages, used as their tutorials use them. Each imports its package itself."""

from typing import Any

import torch
from torch import Tensor, nn

CLASSES = 10
MELS = 80
OBSERVATIONS, ACTIONS = 16, 4
SENSORS = 20
VOCABULARY = 256


def channels(width: int) -> int:
    """The inputs of a spiking network: the pixels of a digit, or fewer for a tiny one."""
    return min(784, 8 * width)


class LeakyNetwork(nn.Module):
    """Two layers of snntorch's Leaky, which see the same image at every step."""

    def __init__(self, width: int) -> None:
        import snntorch

        super().__init__()
        self.fc1, self.lif1 = nn.Linear(channels(width), width), snntorch.Leaky(beta=0.95)
        self.fc2, self.lif2 = nn.Linear(width, CLASSES), snntorch.Leaky(beta=0.95)

    def forward(self, x: Tensor, steps: int) -> Any:
        mem1, mem2 = self.lif1.init_leaky(), self.lif2.init_leaky()
        spikes, potentials = [], []
        for _ in range(steps):
            spk1, mem1 = self.lif1(self.fc1(x), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            spikes.append(spk2)
            potentials.append(mem2)
        return torch.stack(spikes, dim=0), torch.stack(potentials, dim=0)


class RLeakyNetwork(nn.Module):
    """snntorch's RLeaky, whose spikes come back through a matrix, and a Leaky layer that reads them."""

    def __init__(self, width: int) -> None:
        import snntorch

        super().__init__()
        self.fc1, self.lif1 = nn.Linear(channels(width), width), snntorch.RLeaky(0.9, linear_features=width)
        self.fc2, self.lif2 = nn.Linear(width, CLASSES), snntorch.Leaky(beta=0.9)

    def forward(self, x: Tensor) -> Any:
        spk1, mem1 = self.lif1.init_rleaky()
        mem2 = self.lif2.init_leaky()
        spikes, potentials = [], []
        for step in range(x.size(0)):
            spk1, mem1 = self.lif1(self.fc1(x[step]), spk1, mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            spikes.append(spk2)
            potentials.append(mem2)
        return torch.stack(spikes), torch.stack(potentials)


class SynapticNetwork(nn.Module):
    """Two layers of snntorch's Synaptic, with a fast sigmoid as their surrogate and a decay that learns."""

    def __init__(self, width: int) -> None:
        import snntorch
        from snntorch import surrogate

        super().__init__()
        self.fc1, self.fc2 = nn.Linear(channels(width), width), nn.Linear(width, CLASSES)
        self.lif1, self.lif2 = (
            snntorch.Synaptic(alpha=0.9, beta=0.8, spike_grad=surrogate.fast_sigmoid(), learn_beta=True)
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Any:
        syn1, mem1 = self.lif1.init_synaptic()
        syn2, mem2 = self.lif2.init_synaptic()
        spikes, potentials = [], []
        for step in range(x.size(0)):
            spk1, syn1, mem1 = self.lif1(self.fc1(x[step]), syn1, mem1)
            spk2, syn2, mem2 = self.lif2(self.fc2(spk1), syn2, mem2)
            spikes.append(spk2)
            potentials.append(mem2)
        return torch.stack(spikes), torch.stack(potentials)


class JellyNetwork(nn.Module):
    """Two layers of spikingjelly's LIFNode, which give firing rates.

    In the step mode "s" the loop is here, and in "m" it is in each LIFNode. The nodes keep their potentials,
    so the caller resets them between batches.
    """

    def __init__(self, width: int, step_mode: str) -> None:
        from spikingjelly.activation_based import functional, layer, neuron, surrogate

        super().__init__()
        self.step_mode = step_mode
        self.layers = nn.Sequential(
            layer.Linear(channels(width), width, bias=False),
            neuron.LIFNode(tau=2.0, surrogate_function=surrogate.ATan()),
            layer.Linear(width, CLASSES, bias=False),
            neuron.LIFNode(tau=2.0, surrogate_function=surrogate.ATan()),
        )
        functional.set_step_mode(self.layers, step_mode)
        _excite(self, 10)

    def forward(self, x: Tensor) -> Any:
        if self.step_mode == "m":
            return self.layers(x).mean(0)
        rates: Any = 0.0
        for t in range(x.shape[0]):
            rates += self.layers(x[t])
        return rates / x.shape[0]


def reset_jelly(module: nn.Module) -> None:
    from spikingjelly.activation_based import functional

    functional.reset_net(module)


class NorseNetwork(nn.Module):
    """norse's LIFCell, and a leaky integrator that reads its spikes. Both start with no state."""

    def __init__(self, width: int) -> None:
        from norse.torch import LICell, LIFCell

        super().__init__()
        self.fc1, self.lif = nn.Linear(channels(width), width, bias=False), LIFCell()
        self.fc2, self.out = nn.Linear(width, CLASSES, bias=False), LICell()
        _excite(self, 10)

    def forward(self, x: Tensor) -> Any:
        s1 = so = None
        voltages = []
        for ts in range(x.shape[0]):
            z, s1 = self.lif(self.fc1(x[ts, :, :]), s1)
            vo, so = self.out(self.fc2(z), so)
            voltages += [vo]
        return torch.stack(voltages)


def _excite(module: nn.Module, gain: float) -> None:
    """Scales the weights so that the neurons fire, as they do after some training."""
    for weight in module.parameters():
        weight.detach().mul_(gain)


def closed_form(width: int) -> Any:
    from ncps.torch import CfC

    return CfC(SENSORS, width)


def liquid(width: int) -> Any:
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    return LTC(SENSORS, AutoNCP(width, width // 8), batch_first=True)


def tacotron_decoder(width: int) -> Any:
    """At a width of 1,024, these are the package's defaults."""
    from torchaudio.models import Tacotron2

    model = Tacotron2(
        n_mels=MELS,
        symbol_embedding_dim=width // 2,
        encoder_embedding_dim=width // 2,
        decoder_rnn_dim=width,
        attention_rnn_dim=width,
        attention_hidden_dim=max(width // 8, 4),
        attention_location_n_filter=max(width // 32, 2),
        prenet_dim=width // 4,
        postnet_embedding_dim=8,
    )
    return model.decoder


class PolicyEvaluation(nn.Module):
    """What sb3-contrib's RecurrentPPO asks of its policy for each minibatch."""

    def __init__(self, width: int) -> None:
        from gymnasium import spaces
        from sb3_contrib.ppo_recurrent import MlpLstmPolicy

        super().__init__()
        observations, actions = spaces.Box(-10, 10, (OBSERVATIONS,)), spaces.Discrete(ACTIONS)
        self.policy = MlpLstmPolicy(observations, actions, lambda _: 3e-4, lstm_hidden_size=width)

    def forward(self, observations: Tensor, actions: Tensor, states: Any, episode_starts: Tensor) -> Any:
        return self.policy.evaluate_actions(observations, actions, states, episode_starts)


def policy_states(actor: tuple[Tensor, Tensor], critic: tuple[Tensor, Tensor]) -> Any:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    return RNNStates(actor, critic)


def mamba(width: int) -> Any:
    """Two layers, on the sequential path, which is the one that eager torch takes."""
    from transformers import MambaConfig, MambaForCausalLM

    config = MambaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=2,
        use_cache=False,
        use_associative_scan=False,
    )
    return MambaForCausalLM(config)
