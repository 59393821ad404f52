"""Faults that tracing can't see, and that the example hides. `len` gives a size that is not followed."""

import pytest
import torch
from support import Net, mlp
from torch import nn

import growkit
from growkit.verify.difference import difference


def check_is_caught(model, example, real):
    with pytest.warns(UserWarning, match="failed verification"):
        grown = growkit.expand(model.eval(), example, 4)
    torch.testing.assert_close(grown(real), model(real))


@pytest.mark.parametrize("example", [torch.zeros(2, 6, dtype=torch.long), torch.tensor([[3], [7]])])
def test_equal_tokens_or_a_single_one(example):
    def forward(m, ids):
        x = m.embed(ids)
        scores = m.query(x) @ m.key(x).mT / len(m.query.weight) ** 0.5
        return m.head(scores.softmax(-1) @ x)

    parts = {"query": nn.Linear(5, 3), "key": nn.Linear(5, 3), "head": mlp(5, 7, 2)}
    check_is_caught(Net(forward, embed=nn.Embedding(20, 5), **parts), example, torch.randint(20, (3, 6)))


def test_a_batch_of_one():
    def forward(m, x):
        hidden = m.body(x)
        return m.head(hidden + (hidden - hidden.mean(0)) / len(m.body[2].bias))

    check_is_caught(
        Net(forward, body=mlp(3, 5, 7), head=nn.Linear(7, 2)), torch.randn(1, 3), torch.randn(4, 3)
    )


@pytest.mark.parametrize("mask", [-1e9, -1e4, -100.0, -torch.inf])
def test_masked_logits(mask):
    def forward(m, x):
        logits = m.head(m.body(x)) * (1 + 0.002 * len(m.body[2].bias))
        return logits.masked_fill(torch.arange(5) > 1, mask)

    check_is_caught(
        Net(forward, body=mlp(3, 5, 7), head=nn.Linear(7, 5)), torch.randn(4, 3), torch.randn(4, 3)
    )


def test_large_outputs_are_judged_on_their_scale():
    prices = torch.linspace(-1e5, 1e5, 101)
    assert difference([prices], [prices + 1]) == pytest.approx(1e-5)
