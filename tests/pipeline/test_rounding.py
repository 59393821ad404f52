"""Growth in 16 bits is exact up to a stated rounding, or does not happen."""

import pytest
import torch
from support import Net
from torch import nn

import growkit


def sensitive():
    """Its head takes the difference of features that are nearly equal, which magnifies a gain's rounding."""
    model = Net(
        lambda m, x: m.head(m.norm(m.stem(m.first(x).relu()))),
        first=nn.Linear(3, 5),
        stem=nn.Linear(5, 8),
        norm=nn.RMSNorm(8, eps=1e-6),
        head=nn.Linear(8, 2, bias=False),
    )
    gains = torch.linspace(1, 2, 8)
    model.norm.weight.data, model.stem.bias.data = gains, torch.full((8,), 200.0)
    model.head.weight.data = (torch.tensor([1.0, -1]).repeat(4) / gains).repeat(2, 1)
    return model.bfloat16(), torch.randn(16, 3).bfloat16()


def test_what_would_round_too_much_is_held_and_the_rest_grows():
    model, x = sensitive()
    grown = growkit.expand(model, x, channels=3)
    assert (grown.first.out_features, grown.stem.out_features) == (8, 8)
    assert "float32" in str(growkit.report(grown))
    torch.testing.assert_close(grown.float()(x.float()), model.float()(x.float()), atol=1e-5, rtol=0)
    assert growkit.expand(model, x.float(), channels=3).stem.out_features == 11


def test_strict_growth_is_refused_instead():
    with pytest.raises(growkit.GrowkitError, match="rounding to 16 bits"):
        growkit.expand(*sensitive(), channels=3, strict=True)
