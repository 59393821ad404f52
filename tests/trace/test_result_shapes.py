"""The shapes that a trace works out for itself are the ones that torch gives."""

import random

import pytest
import torch
import torch.nn.functional as F

from growkit.trace.result_shapes import result_shape


def shape_or_none(function, *args):
    try:
        return tuple(function(*args).shape)
    except RuntimeError:
        return None


def test_a_convolution_has_its_real_shape_or_none_if_it_would_fail():
    draw, valid = random.Random(0), 0
    for _ in range(300):
        groups, kernel = draw.choice((1, 2, 4)), [draw.randint(1, 4) for _ in "hw"]
        x = torch.zeros(2, draw.choice((4, 4, 4, 8)), draw.randint(1, 9), draw.randint(1, 9))
        bias = draw.choice((None, torch.zeros(8), torch.zeros(8), torch.zeros(7)))
        pairs = [(draw.randint(low, low + 2), draw.randint(low, low + 2)) for low in (1, 0, 1)]
        args = (x, torch.zeros(8, 4 // groups, *kernel), bias, *pairs, groups)
        expected = shape_or_none(torch.conv2d, *args)
        assert result_shape("conv2d", args, {}) == expected
        valid += expected is not None
    assert 50 < valid < 250


@pytest.mark.parametrize("width", [4, 5])
def test_batch_norm_has_to_fit_its_input(width):
    x, vector = torch.zeros(2, 4, 3, 3), torch.ones(width)
    found = result_shape("batch_norm", (x, vector, vector), {"weight": vector, "bias": vector})
    assert found == shape_or_none(F.batch_norm, x, *[vector] * 4)


def test_a_call_that_may_change_the_type_is_left_to_torch():
    x, rest = torch.zeros(2, 4, 3, 3), (None, (1, 1), (0, 0), (1, 1), 1)
    weight = torch.zeros(8, 4, 1, 1)
    assert result_shape("conv2d", (x, weight, *rest), {}) == (2, 8, 3, 3)
    assert result_shape("conv2d", (x, weight.double(), *rest), {}) is None
    with torch.autocast("cpu"):
        assert result_shape("conv2d", (x, weight, *rest), {}) is None
