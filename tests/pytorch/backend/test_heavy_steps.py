"""Steps with convolutions, pools, norms and indexing become scans, and give what they give in eager torch."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from support.compiled_loops import check  # noqa: E402

T, B, C, H, W = 4, 2, 6, 8, 10
SOURCES, TARGETS = torch.randint(W, (2, 15), generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.conv, self.rows = step, nn.Conv2d(C, C, 3, padding=1), nn.Linear(W, W)
        self.scale, self.shift = nn.Parameter(torch.randn(C)), nn.Parameter(torch.randn(C))

    def forward(self, x, h):
        ys = []
        for x_t in x:
            ys.append(h := torch.tanh(x_t + self.step(self, h)))
        return torch.stack(ys)


def enlarged(x):
    return F.interpolate(x, size=(H, W))


def tied(x):
    """Many neighbours are equal, and each has a gradient."""
    return (x * 2).round().detach() + (x - x.detach())


def messages(net, h, how):
    sent = net.conv(h)[..., SOURCES]
    return h.scatter_reduce(3, TARGETS.expand_as(sent), sent, how, include_self=False)


QUICK = {
    "max_pool": lambda net, h: enlarged(F.max_pool2d(net.conv(h), 2)),
    "gathered_image": lambda net, h: net.conv(h)[..., SOURCES[:W]],
}
SLOW = {
    "ties_in_a_pool": lambda net, h: enlarged(
        F.max_pool2d(tied(net.conv(h)), (2, 3), (3, 2), 1, (2, 1), True)
    ),
    "ties_in_a_volume": lambda net, h: F.max_pool3d(tied(net.conv(h)), 3, 1, 1),
    "ties_in_an_adaptive_pool": lambda net, h: enlarged(F.adaptive_max_pool2d(tied(net.conv(h)), 3)),
    "wide_pool": lambda net, h: F.avg_pool2d(net.conv(h), (1, 9), 1, (0, 4)),
    "greatest_message": lambda net, h: messages(net, h, "amax"),
    "mean_message": lambda net, h: messages(net, h, "mean"),
    "average_pool": lambda net, h: enlarged(F.avg_pool2d(net.conv(h), 2)),
    "overlapping_max_pool": lambda net, h: enlarged(F.max_pool2d(net.conv(h), 3, 2, 1)),
    "product_of_an_image": lambda net, h: net.rows(net.conv(h)),
    "picked_channels": lambda net, h: net.conv(h)[:, torch.arange(C) // 2],
    "bilinear": lambda net, h: F.interpolate(net.conv(h)[..., :3, :4], size=(H, W), mode="bilinear"),
    "group_norm": lambda net, h: F.group_norm(net.conv(h), 2, net.scale, net.shift),
    "instance_norm": lambda net, h: F.instance_norm(net.conv(h), weight=net.scale, bias=net.shift),
    "transposed": lambda net, h: F.conv_transpose2d(h[..., ::2, ::2], net.conv.weight, net.shift, 2, 1, 1),
    "grid_sample": lambda net, h: F.grid_sample(h, net.conv(h)[:, :2].movedim(1, -1) / 8, align_corners=True),
}
STEPS = [
    pytest.param(step, id=name, marks=() if name in QUICK else pytest.mark.slow)
    for name, step in (QUICK | SLOW).items()
]


@pytest.mark.parametrize("step", STEPS)
def test_a_step_on_images_gives_torchs_results_and_gradients(step):
    torch.manual_seed(1)
    x, h = torch.randn(T, B, C, H, W, requires_grad=True), torch.randn(B, C, H, W, requires_grad=True)
    assert check(Net(step), x, h, tolerance=2e-4) == ([T], [])


@pytest.mark.parametrize("width", [37, *(pytest.param(n, marks=pytest.mark.slow) for n in (5, 64))])
def test_rows_that_do_not_fill_their_vectors_are_added_once(width):
    def passing(h, sources, targets):
        for _ in range(T):
            h = torch.tanh(h.index_add(0, targets, h[sources] * 0.3))
        return h

    torch.manual_seed(0)
    assert check(passing, torch.randn(W, width, requires_grad=True), SOURCES, TARGETS) == ([T], [])
