"""A hypothesis strategy for random networks. It draws a recipe, so that a network can be built twice."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support import Net, conv
from torch import nn

SIDE = 4


def _smooth():
    return nn.SiLU()


def _split(m, x):
    left, right = m.widen(x).split([m.left, m.right], 1)
    return torch.cat([m.work(right), left], 1)


def _sliced(m, x):
    y = m.widen(x)
    return y[:, : m.kept].tanh() * y[:, m.kept :]


def _excite(m, x):
    return x * m.excite(m.squeeze(F.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


def _stacked(m, x):
    return torch.stack([m.a(x), m.b(x).tanh()], 2).flatten(1, 2)


def _resampled(m, x):
    return F.interpolate(F.max_pool2d(F.pad(m.work(x), (1, 1, 1, 1)), 3), size=SIDE, mode="bilinear")


def _attention(m, x):
    q, k, v = (part.unflatten(-1, (m.heads, -1)).transpose(1, 2) for part in m.qkv(m.norm(x)).chunk(3, -1))
    return x + m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _grouped_query(m, x):
    y = m.norm(x)
    q, k, v = (layer(y).view(*y.shape[:2], -1, m.size).transpose(1, 2) for layer in (m.q, m.k, m.v))
    first, second = q.chunk(2, -1)
    q = q * m.angles.cos() + torch.cat([-second, first], -1) * m.angles.sin()
    return x + m.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


def _gated_mlp(m, x):
    return x + m.down(F.silu(m.gate(y := m.norm(x))) * m.up(y))


# Each takes the input width and a size to use, and gives a module and its output width.
IMAGE_BLOCKS = {
    "conv": lambda c, w: (nn.Sequential(conv(c, w, bias=False), nn.BatchNorm2d(w), nn.ReLU()), w),
    "instance": lambda c, w: (nn.Sequential(conv(c, w), nn.InstanceNorm2d(w, affine=True), nn.PReLU(w)), w),
    "group norm": lambda c, w: (nn.Sequential(conv(c, 2 * w), nn.GroupNorm(w, 2 * w), _smooth()), 2 * w),
    "depthwise": lambda c, w: (nn.Sequential(conv(c, c, groups=c), _smooth()), c),
    "grouped": lambda c, w: (nn.Sequential(conv(c, 2 * w, 1), _smooth(), conv(2 * w, 6, groups=2)), 6),
    "residual": lambda c, w: (Net(lambda m, x: x + m.b(m.a(x).relu()), a=conv(c, w), b=conv(w, c)), c),
    "dense": lambda c, w: (Net(lambda m, x: torch.cat([x, m.a(x).tanh()], 1), a=conv(c, w)), c + w),
    "chunk": lambda c, w: (Net(lambda m, x: torch.mul(*m.a(x).tanh().chunk(2, 1)), a=conv(c, 2 * w)), w),
    "split": lambda c, w: (Net(_split, widen=conv(c, w + 2), work=conv(2, 3), left=w, right=2), w + 3),
    "slice": lambda c, w: (Net(_sliced, widen=conv(c, 2 * w), kept=w), w),
    "stack": lambda c, w: (Net(_stacked, a=conv(c, w), b=conv(c, w, 1)), 2 * w),
    "excite": lambda c, w: (Net(_excite, squeeze=conv(c, w, 1), excite=conv(w, c, 1)), c),
    "shuffle": lambda c, w: (nn.Sequential(conv(c, 4 * w), nn.PixelShuffle(2), nn.AvgPool2d(2)), w),
    "transposed": lambda c, w: (nn.Sequential(nn.ConvTranspose2d(c, w, 3, padding=1), _smooth()), w),
    "resample": lambda c, w: (Net(_resampled, work=conv(c, w)), w),
    "softmax": lambda c, w: (nn.Sequential(conv(c, w), nn.Softmax(1), conv(w, 3)), 3),
}
TOKEN_BLOCKS = {
    "linear": lambda c, w: (nn.Sequential(nn.Linear(c, w + 2), nn.GELU()), w + 2),
    "einsum": lambda c, w: (
        Net(
            lambda m, x: torch.einsum("btc,oc->bto", x, m.weight), weight=nn.Parameter(torch.randn(w + 2, c))
        ),
        w + 2,
    ),
    "layer norm": lambda c, w: (nn.Sequential(nn.Linear(c, w + 2), nn.LayerNorm(w + 2)), w + 2),
    "attention": lambda c, w: (
        Net(_attention, norm=nn.LayerNorm(c), qkv=nn.Linear(c, 6 * w), out=nn.Linear(2 * w, c), heads=w),
        c,
    ),
    "grouped query": lambda c, w: (
        Net(
            _grouped_query,
            **{"norm": nn.RMSNorm(c), "size": 2, "angles": nn.Buffer(torch.randn(SIDE**2, 2))},
            **{"q": nn.Linear(c, 4 * w), "k": nn.Linear(c, 2 * w), "v": nn.Linear(c, 2 * w)},
            out=nn.Linear(4 * w, c),
        ),
        c,
    ),
    "gated mlp": lambda c, w: (
        Net(_gated_mlp, norm=nn.RMSNorm(c), gate=nn.Linear(c, w), up=nn.Linear(c, w), down=nn.Linear(w, c)),
        c,
    ),
    "encoder": lambda c, w: (
        nn.Sequential(
            nn.Linear(c, 6),
            nn.TransformerEncoderLayer(6, 2, w, 0.0, "gelu", batch_first=True, norm_first=True),
        ),
        6,
    ),
    "lstm": lambda c, w: (
        Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(c, w, batch_first=True, bidirectional=True)),
        2 * w,
    ),
    "gru": lambda c, w: (Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(c, w + 1, 2, batch_first=True)), w + 1),
}


def _blocks(table):
    return st.lists(st.tuples(st.sampled_from(sorted(table)), st.integers(2, 4)), max_size=3)


recipes = st.tuples(_blocks(IMAGE_BLOCKS), _blocks(TOKEN_BLOCKS), st.sampled_from(["flatten", "mean", "max"]))


def build(recipe):
    image_blocks, token_blocks, pooling = recipe
    layers, width = [conv(3, 4), _smooth(), conv(4, 4)], 4
    for kind, size in image_blocks:
        block, width = IMAGE_BLOCKS[kind](width, size)
        layers.append(block)
    layers.append(Net(lambda m, x: x.flatten(2).permute(0, 2, 1)))
    for kind, size in token_blocks:
        block, width = TOKEN_BLOCKS[kind](width, size)
        layers.append(block)
    pool = {
        "flatten": lambda m, x: x.reshape(len(x), -1),
        "mean": lambda m, x: x.mean(1),
        "max": lambda m, x: x.amax(1),
    }
    layers += [Net(pool[pooling]), nn.Linear(width * (SIDE**2 if pooling == "flatten" else 1), 3)]
    return nn.Sequential(*layers).double()


def example():
    return torch.randn(8, 3, SIDE, SIDE, dtype=torch.float64)
