"""On fake CUDA tensors, mixing devices raises, and so does reading a value, which would wait for a GPU."""

import pytest
import torch
from support import images, small_cnn
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

import growkit
from growkit.apply.optimizer import carry_optimizer
from growkit.apply.tensors import grow_tensors
from growkit.pipeline.history import history_of
from growkit.trace.tensors import named_tensors, swap_tensors


def faked(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")


def move(model):
    swap_tensors(model, {name: faked(tensor) for name, tensor in named_tensors(model).items()})


def step(model, optimizer):
    """Autograd's engine would ask the driver for its devices, so the gradients are made up."""
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def test_the_fakes_do_catch_both_faults():
    real = torch.ones(3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        with pytest.raises(RuntimeError, match="device"):
            faked(real) + torch.ones(3)
        with pytest.raises(DataDependentOutputException):
            faked(real).sum().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"init": "preserve"}, {"init": "split"}, {"outputs": 2}])
def test_growth_stays_on_the_device_and_never_waits(options, dtype):
    model = nn.Sequential(small_cnn(), nn.LazyLinear(8), nn.LayerNorm(8), nn.Linear(8, 3))
    model(images())
    growth = history_of(growkit.expand(model, images(), 4, **options)).steps[-1]
    model.to(dtype)
    with FakeTensorMode(allow_non_fake_inputs=True):
        move(model)
        step(model, optimizer := torch.optim.AdamW(model.parameters(), foreach=False))
        old = dict(model.named_parameters())
        growth.install(model, grow_tensors(named_tensors(model), growth))
        carry_optimizer(optimizer, old, dict(model.named_parameters()), growth, model)
    moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert {tensor.device.type for tensor in (*named_tensors(model).values(), *moments)} == {"cuda"}


@pytest.mark.parametrize("mode", ["ramp", "learned"])
@pytest.mark.parametrize("pressure", [{"alpha": 0.01}, {"density": 0.3, "ramp_steps": 2}])
def test_a_sparse_step_stays_on_the_device_and_never_waits(mode, pressure):
    model = small_cnn()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
    sparse = growkit.SparseGrow(model, optimizer, threshold_mode=mode, **pressure)
    sparse.preserve(0.5)
    with FakeTensorMode(allow_non_fake_inputs=True):
        move(model)
        optimizer.param_groups[0]["params"][:] = model.parameters()
        for name, gate in sparse.gates.items():
            vars(gate).update(
                {key: faked(value) for key, value in vars(gate).items() if torch.is_tensor(value)}
            )
            gate.parameter = model.get_parameter(name)
        for _ in range(3):
            for pruner in sparse.pruners.values():
                pruner.threshold.grad = torch.ones_like(pruner.threshold)
            step(model, optimizer)
        assert sparse.penalty().is_cuda and sparse.steps == 3
