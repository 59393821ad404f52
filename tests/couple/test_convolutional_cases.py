"""Topologies that are known to break tools which change channel counts."""

import pytest
import torch
import torch.nn.functional as F
from support import Net, check_growth, conv, held_groups, images
from torch import nn

import growkit


def test_chunk_with_residual_blocks_on_one_half():
    def forward(m, x):
        kept, worked = m.stem(x).relu().chunk(2, 1)
        first = worked + m.one(worked)
        second = first + m.two(first)
        return m.head(torch.cat([kept, worked, first, second], 1))

    def block():
        return nn.Sequential(conv(4, 5), nn.SiLU(), conv(5, 4))

    grown = check_growth(Net(forward, stem=conv(3, 8), one=block(), two=block(), head=conv(16, 2)), images())
    assert (grown.stem.out_channels, grown.head.in_channels) == (14, 28)


def test_cat_of_unequal_widths_keeps_old_columns_in_their_segments():
    model = Net(
        lambda m, x: m.head(m.norm(torch.cat([branch(x) for branch in m.branches], 1)).relu()),
        branches=nn.ModuleList(conv(3, width) for width in (2, 3, 5, 7)),
        norm=nn.BatchNorm2d(17),
        head=conv(17, 2),
    )
    grown = check_growth(model, images())
    old_places = [0, 1, 5, 6, 7, *range(11, 16), *range(19, 26)]
    assert torch.equal(grown.head.weight[:, old_places], model.head.weight)
    assert grown.norm.num_features == 29


def test_the_same_tensor_twice_in_one_cat():
    model = Net(lambda m, x: m.head(torch.cat([y := m.a(x).relu(), x, y], 1)), a=conv(3, 4), head=conv(11, 2))
    assert check_growth(model, images()).head.in_channels == 17


def test_pixel_shuffle():
    grown = check_growth(nn.Sequential(conv(3, 16), nn.PixelShuffle(2), nn.ReLU(), conv(4, 2)), images())
    assert (grown[0].out_channels, grown[3].in_channels) == (28, 7)


def test_pixel_unshuffle():
    grown = check_growth(nn.Sequential(conv(3, 4), nn.PixelUnshuffle(2), nn.ReLU(), conv(16, 2)), images())
    assert grown[3].in_channels == 28


def test_grouped_convolution_gains_whole_groups():
    model = nn.Sequential(conv(3, 4), nn.ReLU(), conv(4, 8, groups=2), nn.ReLU(), conv(8, 2))
    grouped = check_growth(model, images())[2]
    assert (grouped.in_channels, grouped.out_channels, grouped.groups) == (8, 16, 4)


def test_depthwise_with_a_multiplier():
    model = nn.Sequential(conv(3, 4), nn.ReLU(), conv(4, 8, groups=4), nn.ReLU(), conv(8, 2))
    depthwise = check_growth(model, images())[2]
    assert (depthwise.in_channels, depthwise.out_channels, depthwise.groups) == (7, 14, 7)


def test_one_output_channel_is_not_depthwise():
    model = nn.Sequential(conv(3, 64), nn.ReLU(), conv(64, 1), nn.Tanh(), conv(1, 2))
    middle = check_growth(model, images())[2]
    assert (middle.in_channels, middle.out_channels, middle.groups) == (67, 4, 1)


def test_gated_halves_of_a_depthwise_convolution():
    def forward(m, x):
        a, b = m.depthwise(m.stem(x)).chunk(2, 1)
        return m.head(F.gelu(a) * b)

    model = Net(forward, stem=conv(3, 8), depthwise=conv(8, 8, groups=8), head=conv(4, 2))
    assert check_growth(model, images()).depthwise.groups == 14


def test_flatten_at_a_length_above_one():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(20, 3))
    assert check_growth(model, torch.randn(4, 2, 7))[3].in_features == 35


def test_view_with_an_attribute_into_a_transposed_convolution():
    model = Net(
        lambda m, z: m.up(m.fc(z).view(-1, m.c, 4, 4).relu()),
        fc=nn.Linear(5, 96),
        up=nn.ConvTranspose2d(6, 2, 2),
        c=6,
    )
    grown = check_growth(model, torch.randn(8, 5))
    assert (grown.c, grown.fc.out_features, model.c) == (9, 144, 6)


def test_a_literal_size_holds_its_group():
    model = Net(
        lambda m, x: m.out(m.fc(m.conv(x).relu().view(-1, 400)).relu()),
        conv=conv(3, 16),
        fc=nn.Linear(400, 7),
        out=nn.Linear(7, 2),
    )
    grown = check_growth(model, images(side=5), held=["conv"])
    assert "view" in held_groups(grown)["conv"]
    assert grown.fc.weight.shape == (10, 400)


def test_squeeze_and_excite():
    def forward(m, x):
        x = m.stem(x).relu()
        return m.head(x * m.excite(m.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid())

    model = Net(forward, stem=conv(3, 8), squeeze=conv(8, 4, 1), excite=conv(4, 8, 1), head=conv(8, 2))
    assert check_growth(model, images(), channels=16).squeeze.weight.shape[:2] == (20, 24)


def test_per_channel_parameters():
    model = Net(
        lambda m, x: m.head(m.act(m.norm(m.stem(x))) * m.scale[:, None, None] + m.shift),
        stem=conv(3, 5),
        norm=nn.InstanceNorm2d(5, affine=True, track_running_stats=True),
        act=nn.PReLU(5),
        scale=nn.Parameter(torch.ones(5)),
        shift=nn.Parameter(torch.zeros(1, 5, 1, 1)),
        head=conv(5, 2),
    )
    grown = check_growth(model, images())
    assert (grown.act.num_parameters, grown.norm.num_features, len(grown.scale)) == (8, 8, 8)


def test_channel_shuffle_is_exact_or_held():
    def forward(m, x):
        for block in m.blocks:
            left, right = x.chunk(2, 1) if x.shape[1] > 3 else m.stem(x).chunk(2, 1)
            x = torch.cat([left, block(right)], 1)
            batch, channels, height, width = x.shape
            x = (
                x.view(batch, 2, channels // 2, height, width)
                .transpose(1, 2)
                .reshape(batch, -1, height, width)
            )
        return m.head(x)

    blocks = nn.ModuleList(nn.Sequential(conv(4, 6), nn.ReLU(), conv(6, 4)) for _ in range(3))
    model = Net(forward, stem=conv(3, 8), blocks=blocks, head=conv(8, 2))
    grown = check_growth(model, images(), held=["stem", "blocks.0.2", "blocks.1.2", "blocks.2.2"])
    assert grown.blocks[0][0].out_channels == 9


def test_two_inputs_a_dict_output_and_an_exposed_feature():
    def forward(m, image, vector):
        features = m.mix(m.image(image).mean((2, 3)).relu() + m.vector(vector)).relu()
        return {"logits": m.head(features), "features": features}

    model = Net(forward, image=conv(3, 6), vector=nn.Linear(4, 6), mix=nn.Linear(6, 5), head=nn.Linear(5, 2))
    grown = check_growth(model, {"image": images(), "vector": torch.randn(4, 4)})
    assert grown.mix.weight.shape == (5, 9)
    assert "output" in next(group.held for group in growkit.report(grown).groups if group.name == "mix")


def test_one_module_called_twice():
    model = Net(
        lambda m, x: m.head(m.twice(m.twice(m.stem(x)).relu())),
        stem=conv(3, 4),
        twice=conv(4, 4),
        head=conv(4, 2),
    )
    assert check_growth(model, images()).twice.weight.shape[:2] == (7, 7)


def test_a_shared_weight_stays_shared():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    model[3].weight = model[1].weight
    grown = check_growth(model, torch.randn(8, 3))
    assert grown[3].weight is grown[1].weight
    assert grown[3].in_features == 7


def test_frozen_layers_stay_frozen():
    model = nn.Sequential(conv(3, 4), nn.ReLU(), conv(4, 4), nn.ReLU(), conv(4, 2))
    model[0].requires_grad_(False)
    grown = check_growth(model, images())
    assert [p.requires_grad for p in grown.parameters()] == [False, False, True, True, True, True]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.Tanh()))


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (lambda: nn.Softmax(-1), "softmax"),
        (lambda: Net(lambda m, x: Doubling.apply(x)), "Doubling"),
        (scripted, "TorchScript"),
        (lambda: Net(lambda m, x: torch.fft.fft(x).real), "fft"),
    ],
)
def test_what_has_no_rule_is_held_by_name(middle, named):
    model = nn.Sequential(nn.Linear(3, 6), middle(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    grown = check_growth(model, torch.randn(8, 3), held=["0"])
    assert named in held_groups(grown)["0"]
    assert grown[2].weight.shape == (8, 6)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_transposed_convolutions(rank, groups):
    plain, transposed = (getattr(nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose"))
    model = nn.Sequential(
        plain(2, 4, 1), nn.GELU(), transposed(4, 8, 2, 2, groups=groups), nn.GELU(), plain(8, 2, 1)
    )
    assert check_growth(model, torch.randn(3, 2, *[3] * rank))[2].out_channels > 8


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: (x @ m.a).tanh() @ m.b.T,
        lambda m, x: torch.einsum("bh,oh->bo", torch.einsum("bi,ih->bh", x, m.a).relu(), m.b),
        lambda m, x: F.linear(torch.mm(x, m.a).relu(), m.b),
    ],
)
def test_bare_parameters(product):
    model = Net(product, a=nn.Parameter(torch.randn(3, 5)), b=nn.Parameter(torch.randn(2, 5)))
    assert check_growth(model, torch.randn(8, 3)).a.shape == (3, 8)


def test_new_rows_fire_on_an_input_that_was_copied_into_a_padded_batch():
    def forward(m, x):
        padded = x.new_zeros(1, 3, 12, 12)
        padded[..., :8, :8].copy_(x)
        return m.head(m.squeeze(m.stem(padded).relu().mean((2, 3))).relu())

    model = Net(forward, stem=conv(3, 8), squeeze=nn.Linear(8, 6), head=nn.Linear(6, 5))
    x, fired = images(batch=1), []
    grown = growkit.expand(model, x, 16)
    grown.squeeze.register_forward_hook(lambda module, args, output: fired.append(output[0, 6:] > 0))
    grown(x)
    assert fired[0].tolist() == [True] * 16
