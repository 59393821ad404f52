"""Reparametrised weights, wrappers, dtypes and memory formats."""

import accelerate
import pytest
import torch
import torch.distributed as dist
from checks import output_difference
from support import Net, check_growth, conv, images, mlp, small_cnn
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import growkit

REPARAMETRISATIONS = {
    "old weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", REPARAMETRISATIONS)
def test_reparametrised_weights(kind, tmp_path):
    def make():
        wrap = REPARAMETRISATIONS[kind]
        return nn.Sequential(wrap(conv(3, 5)), nn.Tanh(), wrap(conv(5, 6)), nn.Tanh(), wrap(conv(6, 2)))

    model = make()
    for _ in range(200):
        model(images())  # The power iteration of spectral norm settles, as it has in a trained model.
    grown = check_growth(model, images())
    assert grown[2].weight.shape[:2] == (9, 8)
    assert (grown[2].out_channels, grown[2].in_channels) == (9, 8)
    growkit.save(grown, tmp_path / "wide.safetensors")
    x = images().double()
    assert output_difference(grown, growkit.load(tmp_path / "wide.safetensors", make()), x) == 0


def test_a_compiled_model_stays_compiled():
    model, x = torch.compile(small_cnn().eval(), backend="eager"), images()
    expected = model(x)
    grown = growkit.expand(model, x, 3)
    assert type(grown) is type(model)
    assert grown._orig_mod[0].out_channels == 11
    torch.testing.assert_close(grown(x), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_distributed_data_parallel_trains_on(inplace, tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        model, x = nn.parallel.DistributedDataParallel(mlp(3, 4, 2)), torch.randn(8, 3)
        model(x).sum().backward()
        expected = model(x).detach()
        model(x).sum().backward()
        grown = growkit.expand(model, x, 3, inplace=inplace)
        for _ in range(2):
            output = grown(x)
            output.sum().backward()
        torch.testing.assert_close(output, expected)
        assert grown.module[2].weight.grad[:, 4:].any()
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model = Net(
        lambda m, x: m.head(checkpoint(m.block, m.stem(x), use_reentrant=reentrant)),
        stem=nn.Linear(3, 4),
        block=mlp(4, 5, 4),
        head=nn.Linear(4, 2),
    )
    assert check_growth(model, torch.randn(8, 3)).block[0].weight.shape == (8, 7)


def test_channels_last_stays():
    grown = growkit.expand(small_cnn().to(memory_format=torch.channels_last), images(), 3)
    assert grown[3].weight.is_contiguous(memory_format=torch.channels_last)
    assert not grown[3].weight.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_and_rounding_is_reported_apart(dtype):
    model = nn.Sequential(nn.Linear(3, 16), nn.LayerNorm(16), nn.Linear(16, 2)).to(dtype)
    grown = growkit.expand(model, torch.randn(8, 3, dtype=dtype), 3)
    report = growkit.report(grown)
    assert {parameter.dtype for parameter in grown.parameters()} == {dtype}
    assert report.difference < 1e-5 < report.stored_difference < 3e-2


def test_a_model_that_is_partly_offloaded_is_refused_as_such_and_still_runs(tmp_path):
    model, x = mlp(3, 5, 2), torch.randn(4, 3)
    expected = model(x)
    accelerate.disk_offload(model[2], tmp_path, torch.device("cpu"))
    with pytest.raises(growkit.GrowkitError, match="offloaded the weights of 2"):
        growkit.expand(model, x, 2)
    assert torch.equal(model(x), expected)
