"""The compiled kernels against torch's own operations."""

import pytest
import torch
from sparse_support import KINDS, assert_same, sgd, task, train, weights

import growkit
from growkit.sparse import fused


@pytest.fixture
def compiler(monkeypatch):
    """Call it to compile again with another $CC."""

    def use(command):
        monkeypatch.setenv("CC", command)
        fused.library.cache_clear()

    yield use
    fused.library.cache_clear()


def two_tasks(kind, layout, **options):
    torch.manual_seed(0)
    build, shape = KINDS[kind]
    model = build().to(memory_format=layout)
    sparse = growkit.SparseGrow(model, sgd(model, weight_decay=1e-3), **options)
    train(sparse, task(0, shape), 20)
    sparse.end_task()
    sparse.expand(task(0, shape)[0], 2)
    train(sparse, task(1, shape), 20)
    assert 0 < sparse.keep_ratio() < 1
    return weights(model), sparse.thresholds, sparse.preserved


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("mlp", torch.preserve_format), ("conv", torch.preserve_format), ("conv", torch.channels_last)],
)
@pytest.mark.parametrize("mode", ["ramp", "learned"])
@pytest.mark.parametrize("pressure", [{"alpha": 0.01}, {"density": 0.3, "ramp_steps": 10}])
def test_training_is_the_same_with_and_without_the_kernels(monkeypatch, kind, layout, mode, pressure):
    if (library := fused.library()) is None:
        pytest.skip("needs Linux and a C compiler")
    called = set()

    class Watched:
        def __getattr__(self, kernel):
            called.add(kernel)
            return getattr(library, kernel)

    monkeypatch.setattr(fused, "library", Watched)
    fast = two_tasks(kind, layout, threshold_mode=mode, **pressure)
    monkeypatch.setattr(fused, "library", lambda: None)
    plain = two_tasks(kind, layout, threshold_mode=mode, **pressure)
    if mode == "learned" and "alpha" in pressure:
        assert called == {"gate", "mask", "threshold_gradient"}
        # The one kernel that sums floats, and in another order.
        torch.testing.assert_close(fast, plain, rtol=0, atol=1e-5)
    else:
        assert called == {"gate", "mask"}
        assert_same(fast, plain)


@pytest.mark.parametrize("command", ["false", "no-such-compiler", "true", "'"])
def test_a_missing_or_broken_compiler_falls_back(compiler, command):
    expected = two_tasks("mlp", torch.preserve_format, alpha=0.01)
    compiler(command)
    assert fused.library() is None
    assert_same(two_tasks("mlp", torch.preserve_format, alpha=0.01), expected)


@pytest.mark.parametrize(
    ("gradient", "preserved"),
    [
        (torch.ones(4, 6).double(), torch.ones(4, 6).bool()),
        (torch.ones(4, 6), torch.ones(6, 4).bool().T),
        (torch.ones(4, 12)[:, ::2], torch.ones(4, 12).bool()[:, ::2]),
        (torch.ones(4, 6), torch.ones(2, 6).bool()),
    ],
)
def test_memory_that_a_kernel_would_misread_is_left_to_torch(gradient, preserved):
    assert not fused.run("gate", [gradient, preserved], [])
    assert gradient.eq(1).all()
