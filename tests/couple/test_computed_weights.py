"""Convolutions and linear maps whose weights are computed in the forward pass."""

import pytest
import torch
import torch.nn.functional as F
from support import Net, check_growth, conv, images
from torch import nn
from torch.testing import assert_close

import growkit


def by_moments(w):
    return (w - w.mean((1, 2, 3), keepdim=True)) / (
        w.var((1, 2, 3), unbiased=False, keepdim=True) + 1e-5
    ).sqrt()


def by_rows(w):
    w = w - w.mean(1, keepdim=True).mean(2, keepdim=True).mean(3, keepdim=True)
    return w / (w.view(w.size(0), -1).std(dim=1).view(-1, 1, 1, 1) + 1e-5).expand_as(w)


def by_std_mean(w):
    std, mean = torch.std_mean(w, dim=[1, 2, 3], keepdim=True)
    return (w - mean) / (std + 1e-5)


def by_batch_norm(w):
    return F.batch_norm(w.reshape(1, w.shape[0], -1), None, None, training=True).reshape_as(w)


def by_length(w):
    return F.normalize(w.flatten(1), dim=1).view_as(w)


class Computed(nn.Conv2d):
    def __init__(self, inputs, outputs, change):
        super().__init__(inputs, outputs, 3, padding=1)
        self.change = change

    def forward(self, x):
        return F.conv2d(x, self.change(self.weight), self.bias, padding=1)


@pytest.mark.parametrize("change", [by_moments, by_rows, by_std_mean, by_batch_norm, by_length])
def test_standardised_weights_keep_their_old_values(change, tmp_path):
    def forward(m, x):
        x = m.norm(m.a(x)).relu()
        return m.head(x + m.c(m.b(x).tanh()))

    def build():
        layers = {name: Computed(*sizes, change) for name, *sizes in (("a", 3, 8), ("b", 8, 6), ("c", 6, 8))}
        return Net(forward, norm=nn.GroupNorm(2, 8), head=conv(8, 2), **layers).double()

    grown = check_growth(model := build(), x := images())
    assert grown.b.weight.shape[0] == 9
    assert grown.b.weight.shape[1] > 8
    assert torch.equal(grown.b.weight[:6, :8], model.b.weight)
    growkit.save(grown, tmp_path / "m.safetensors")
    assert_close(growkit.load(tmp_path / "m.safetensors", model=build())(x.double()), grown(x.double()))


def test_new_rows_of_an_equalised_weight_allow_for_its_scale():
    model = nn.Sequential(Computed(3, 8, lambda w: w * 0.01), nn.Tanh(), conv(8, 2))
    assert 0.1 < 0.01 * check_growth(model, images())[0].weight[8:].std() < 0.5


def modulated(m, x, style):
    batch, channels, height, width = x.shape
    weight = 0.2 * m.weight * style.view(batch, 1, channels, 1, 1)
    weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4]) + 1e-8).view(batch, m.outputs, 1, 1, 1)
    weight = weight.view(batch * m.outputs, channels, 3, 3)
    x = F.conv2d(x.reshape(1, batch * channels, height, width), weight, padding=1, groups=batch)
    return x.view(batch, m.outputs, height, width)


def mixed(m, x, routing):
    batch, channels, height, width = x.shape
    weight = (routing.sigmoid() @ m.weight.flatten(1)).view(batch * m.outputs, channels, 3, 3)
    x = F.conv2d(x.reshape(1, batch * channels, height, width), weight, padding=1, groups=batch)
    return x.view(batch, m.outputs, height, width)


def mixed_one_by_one(m, x, routing):
    weights = (routing.softmax(1)[:, :, None, None, None, None] * m.weight).sum(1)
    return torch.cat(
        [F.conv2d(one, weight, padding=1) for one, weight in zip(x.split(1), weights, strict=True)]
    )


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    ("layer", "shape", "controls"),
    [(modulated, (1, 5, 6, 3, 3), 6), (mixed, (2, 5, 6, 3, 3), 2), (mixed_one_by_one, (2, 5, 6, 3, 3), 2)],
)
def test_a_weight_for_each_sample(layer, shape, controls, batch):
    def forward(m, x):
        return m.head(m.layer(m.stem(x).tanh(), m.control(x.mean((2, 3)))).tanh())

    layer = Net(layer, weight=nn.Parameter(torch.randn(shape) * 0.2), outputs=5)
    model = Net(
        forward, stem=conv(3, 6), control=nn.Linear(3, controls), layer=layer, head=conv(5, 2)
    ).double()
    grown = growkit.expand(model, images(batch=batch).double(), channels=3, strict=True)
    assert grown.layer.weight.shape[1:3] == (8, 9)
    assert_close(grown(x := images(batch=3).double()), model(x))
    assert len(grown.layer.weight[0, 5:, 0, 0, 0].unique()) == 3


def test_a_low_rank_weight():
    def forward(m, x):
        return m.head(F.linear(m.stem(x).tanh(), m.weight + 0.5 * m.up @ m.down).tanh())

    factors = {
        name: nn.Parameter(torch.randn(shape))
        for name, *shape in (("weight", 5, 6), ("up", 5, 2), ("down", 2, 6))
    }
    grown = check_growth(
        Net(forward, stem=nn.Linear(3, 6), head=nn.Linear(5, 2), **factors), torch.randn(9, 3)
    )
    assert grown.weight.shape == (8, 9)


@pytest.mark.parametrize("form", ["stored", "repeated", "expanded"])
def test_a_filter_from_a_buffer_treats_new_channels_like_the_old(form):
    def forward(m, x):
        x = m.stem(x)
        count = x.shape[1]
        taps = {"stored": m.taps, "repeated": m.taps.repeat(count, 1, 1, 1)}.get(form)
        taps = m.taps.expand(count, -1, -1, -1) if taps is None else taps
        return m.head(F.conv2d(x, taps, groups=count).tanh())

    model = Net(forward, stem=conv(3, 6), head=conv(6, 2))
    model.register_buffer("taps", torch.rand(1, 1, 3, 3).repeat(6 if form == "stored" else 1, 1, 1, 1))
    grown = check_growth(model, images())
    assert torch.equal(grown.taps[-1], model.taps[0])


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_keeps_its_value_when_train_mode_estimates_it_anew(normed):
    layers = nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 5, 2), nn.Conv2d(5, 2, 1)
    model = nn.Sequential(*(part for layer in layers for part in (normed(layer), nn.Tanh())))
    x = torch.randn(2, 3, 6, 6)
    for _ in range(300):
        model(x)
    grown = growkit.expand(model, x, 12)
    assert grown[2].in_channels == 16 and grown[2].out_channels == 17
    for _ in range(50):
        torch.testing.assert_close(grown(x), model(x), atol=1e-4, rtol=0)
    grown(x).sum().backward()
    assert all(p.grad[:, 5:].any() for p in grown[4].parameters() if p.ndim > 1)
