"""What goes wrong only on a GPU, guarded on a CPU.

On fake CUDA tensors, mixing devices raises, and so does reading a value, which would wait for the device.
"""

import pytest
import torch
from support import Net, images, small_cnn
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

import growkit
from growkit.apply.optimizer import carry_optimizer
from growkit.apply.tensors import grow_tensors
from growkit.pipeline.history import history_of
from growkit.torch_private import get_fp32_precision, set_fp32_precision
from growkit.trace.tensors import named_tensors, swap_tensors
from growkit.verify.precision import full_precision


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
    plan = history_of(growkit.expand(model, images(), 4, **options)).plans[-1]
    model.to(dtype)
    with FakeTensorMode(allow_non_fake_inputs=True):
        move(model)
        step(model, optimizer := torch.optim.AdamW(model.parameters(), foreach=False))
        old = dict(model.named_parameters())
        plan.install(model, grow_tensors(named_tensors(model), plan.change))
        carry_optimizer(optimizer, old, dict(model.named_parameters()), plan.change, model)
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
        for name, state in sparse.states.items():
            vars(state).update({key: faked(t) for key, t in vars(state).items() if torch.is_tensor(t)})
            state.parameter = model.get_parameter(name)
        sparse._refresh()
        for _ in range(3):
            step(model, optimizer)
        assert sparse.penalty().is_cuda and sparse.steps == 3


def _cudnn_rnn_flatten_weight(weights):
    """As cuDNN does, move the weights into one buffer. A trace sees it as one operation."""
    if torch.overrides.has_torch_function(weights):
        return torch.overrides.handle_torch_function(_cudnn_rnn_flatten_weight, weights, weights)
    buffer = torch.cat([weight.detach().flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        weight.data = part.view_as(weight)
    return buffer


@pytest.fixture
def like_cudnn(monkeypatch):
    """Like cuDNN, take the sizes of a recurrent layer's weights from its attributes."""

    def flatten_parameters(layer):
        gates = {"LSTM": 4, "GRU": 3}.get(layer.mode, 1)
        assert layer._flat_weights[0].shape == (gates * layer.hidden_size, layer.input_size)
        if not layer._flat_weights[0].is_meta:
            _cudnn_rnn_flatten_weight(layer._flat_weights)

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_parameters)
    monkeypatch.setattr(_cudnn_rnn_flatten_weight, "__module__", "torch")


@pytest.mark.parametrize("options", [{}, {"inplace": True}, {"only": "embed"}], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_flattened_by_their_new_sizes_and_end_in_one_buffer(
    kind, options, like_cudnn, tmp_path
):
    def forward(model, x):
        model.rnn.flatten_parameters()
        return model.head(model.rnn(model.embed(x))[0])

    def make():
        return Net(forward, embed=nn.Linear(3, 4), rnn=kind(4, 5, 2), head=nn.Linear(5, 2))

    model, x = make(), torch.randn(6, 2, 3)
    expected = model(x)
    grown = growkit.expand(model, x, 2, strict=True, **options)
    assert (grown.rnn.input_size, grown.rnn.hidden_size) == (6, 5 if "only" in options else 7)
    for each in (model, grown):
        assert len({weight.untyped_storage().data_ptr() for weight in each.rnn.parameters()}) == 1
    growkit.save(grown, tmp_path / "grown.safetensors")
    torch.testing.assert_close(growkit.load(tmp_path / "grown.safetensors", make())(x), expected)


@pytest.mark.parametrize(
    "lowered", [("generic", "all"), ("cuda", "all"), ("cuda", "matmul"), ("mkldnn", "conv")]
)
def test_models_are_compared_without_tf32_and_later_settings_still_reach_every_operation(
    lowered, monkeypatch
):
    def precisions():
        kinds = ("conv", "rnn", "matmul")
        return [get_fp32_precision(backend, kind) for backend in ("cuda", "mkldnn") for kind in kinds]

    def after_a_later_setting():
        with torch.backends.flags(fp32_precision="ieee"):
            return precisions()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    set_fp32_precision(*lowered, "tf32")
    try:
        before = precisions(), after_a_later_setting()
        with full_precision():
            assert set(precisions()) == {"ieee"}
        assert (precisions(), after_a_later_setting()) == before
    finally:
        set_fp32_precision(*lowered, "none")
