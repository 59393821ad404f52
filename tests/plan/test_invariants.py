"""What has to hold not only just after growth, but however the model is then trained."""

import pytest
import torch
import torch.nn.functional as F
from support import Net
from torch import nn
from torch.testing import assert_close

import growkit


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def assert_causal(model, x, axis):
    other = x.clone()
    other.narrow(axis, 4, x.shape[axis] - 4).normal_()
    assert_close(model(other).narrow(axis, 0, 4), model(x).narrow(axis, 0, 4))


@pytest.mark.parametrize("init", ["preserve", "random", "split"])
@pytest.mark.parametrize("row", [0, -1])
def test_a_padding_row_stays_zero(init, row):
    model = nn.Sequential(nn.Embedding(9, 4, padding_idx=row), nn.Tanh(), nn.Linear(4, 2))
    table = growkit.expand(model, torch.randint(9, (4, 6)), channels=3, init=init)[0].weight
    assert not table[row].any()
    assert table[4].all()


class Masked(nn.Conv2d):
    def __init__(self, inputs, outputs, in_place):
        super().__init__(inputs, outputs, 3, padding=1)
        self.register_buffer("mask", torch.ones_like(self.weight))
        self.mask[:, :, 2:] = 0
        self.in_place = in_place

    def forward(self, x):
        if not self.in_place:
            return F.conv2d(x, self.weight * self.mask, self.bias, padding=1)
        self.weight.data *= self.mask
        return super().forward(x)


def chomped(kind, **options):
    return Net(lambda m, x: m.conv(x)[:, :, :-2], conv=kind(4, 4, 3, **options))


CAUSAL = {
    "padding layer": (1, lambda: nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 4, 3, dilation=2))),
    "chomp": (1, lambda: chomped(nn.Conv1d, padding=2)),
    "transposed": (1, lambda: chomped(nn.ConvTranspose1d)),
    "shift": (1, lambda: Net(lambda m, x: m.conv(F.pad(x, (1, -1))), conv=nn.Conv1d(4, 4, 3, padding=1))),
    "time and frequency": (2, lambda: nn.Sequential(nn.ZeroPad2d((1, 1, 2, 0)), nn.Conv2d(4, 4, 3))),
    "history": (
        2,
        lambda: Net(
            lambda m, x: m.conv(torch.cat([0 * x[:, :, :2], x], 2)), conv=nn.Conv2d(4, 4, 3, padding=(0, 1))
        ),
    ),
    "mask": (2, lambda: Masked(4, 4, in_place=False)),
    "mask in place": (2, lambda: Masked(4, 4, in_place=True)),
}


def causal_model(name):
    rank, layer = CAUSAL[name]
    kind = nn.Conv1d if rank == 1 else nn.Conv2d
    return nn.Sequential(kind(2, 4, 1), nn.Tanh(), layer(), nn.Tanh(), kind(4, 2, 1)), torch.randn(
        3, 2, *[8] * rank
    )


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize(
    "options", [{"strategy": "depth"}, {"strategy": "lateral"}, {"channels": 3}], ids=str
)
def test_a_causal_model_stays_causal(name, options, tmp_path):
    model, x = causal_model(name)
    grown = trained(growkit.expand(model, x, **options))
    assert_causal(grown, x, 2)
    growkit.save(grown, tmp_path / "m.safetensors")
    assert_close(growkit.load(tmp_path / "m.safetensors", model=causal_model(name)[0])(x), grown(x))


def test_a_new_layer_is_narrow_only_along_time():
    model, x = causal_model("time and frequency")
    assert growkit.expand(model, x, strategy="depth")[2][1].depth[1].kernel_size == (1, 3)


@pytest.mark.parametrize("options", [{"strategy": "lateral"}, {"channels": 3}], ids=str)
def test_an_autoregressive_mask_keeps_its_order(options):
    def layer():
        masked = Net(lambda m, x: F.linear(x, m.weight * m.mask), weight=nn.Parameter(torch.randn(8, 8)))
        masked.register_buffer("mask", torch.ones(8, 8).tril())
        return masked

    model, x = nn.Sequential(layer(), nn.Tanh(), layer()), torch.randn(5, 8)
    assert_causal(trained(growkit.expand(model, x, **options)), x, 1)
    with pytest.raises(growkit.GrowkitError, match="no linear or convolutional layer is left"):
        growkit.expand(model, x, strategy="depth")


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.logsumexp(-1), lambda y: y.topk(2).values])
def test_no_layer_is_added_after_a_tied_head(finish):
    layers = {"embed": nn.Embedding(9, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 9, bias=False)}
    model = Net(lambda m, ids: finish(m.head(m.mix(m.embed(ids)).tanh())), **layers)
    model.head.weight = model.embed.weight
    assert growkit.report(growkit.expand(model, torch.randint(9, (2, 5)), strategy="depth")).layers == ["mix"]
