"""Everyday work on a GPU. With GROWKIT_TEST_DEVICE=cpu, the same tests rehearse without one."""

import copy
import os

import pytest
import timm
import torch
from schedule_support import IDS, llama
from support import Net, images, small_cnn
from sweep_transformers import tiny
from torch import nn
from torch.nn.functional import cross_entropy

import growkit
from growkit.api.checkpoint import expand_source
from growkit.models import ResNet18
from growkit.trace.tensors import count_parameters

DEVICE = os.environ.get("GROWKIT_TEST_DEVICE", "cuda")
pytestmark = [pytest.mark.cuda] * (DEVICE == "cuda")


def recurrent(kind, **options):
    def forward(model, x):
        model.rnn.flatten_parameters()
        return model.head(model.rnn(x)[0])

    width = 24 * (1 + options.get("bidirectional", False))
    return Net(forward, rnn=kind(6, 24, 2, **options), head=nn.Linear(width, 4)), torch.randn(9, 3, 6)


def attention():
    blocks = (nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, norm_first=True) for _ in range(2))
    return nn.Sequential(nn.Linear(6, 32), nn.Sequential(*blocks), nn.Linear(32, 4)), torch.randn(3, 9, 6)


WITH_BLOCKS = {
    "resnet": lambda: (ResNet18(3, width=8), images(side=32)),
    "convnext": lambda: (timm.create_model("test_convnext"), images(side=64)),
    "vit": lambda: (timm.create_model("test_vit", depth=2, img_size=32), images(side=32)),
    "attention": attention,
    **{
        name: lambda name=name: (tiny(name), IDS)
        for name in ("LlamaForCausalLM", "Qwen3MoeForCausalLM", "GPT2LMHeadModel")
    },
}
WITHOUT_BLOCKS = {
    "efficientnet": lambda: (timm.create_model("test_efficientnet"), images(side=64)),
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU),
    "rnn": lambda: recurrent(nn.RNN, bias=False),
}
MODELS = WITH_BLOCKS | WITHOUT_BLOCKS


def moved(model, x, dtype=torch.float32):
    return copy.deepcopy(model).to(DEVICE, dtype), x.to(DEVICE, dtype if x.is_floating_point() else x.dtype)


def result(model, x):
    return getattr(found := model(x), "logits", found).float()


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_grows_as_it_does_on_the_cpu_and_trains(name, dtype):
    model, x = MODELS[name]()
    there, y = moved(model.eval(), x, dtype)
    for grow in (growkit.expand, growkit.deepen) if name in WITH_BLOCKS else (growkit.expand,):
        grown = grow(there, y, 2)
        assert count_parameters(grown) == count_parameters(grow(model, x, 2)), growkit.report(grown)
        assert {(p.device.type, p.dtype) for p in grown.parameters()} == {(DEVICE, dtype)}
        expected = result(there, y)
        assert (result(grown, y) - expected).abs().max() <= 0.05 * expected.abs().max()
        result(grown.train(), y).square().mean().backward()
        assert all(p.grad is None or p.grad.isfinite().all() for p in grown.parameters())


@pytest.mark.parametrize("options", [{"channels": 3}, {"strategy": "lateral"}, {"strategy": "depth"}])
def test_a_saved_model_is_loaded_onto_the_device_of_its_original(options, tmp_path):
    model, x = moved(small_cnn().eval(), images(), torch.bfloat16)
    growkit.save(grown := growkit.expand(model, x, **options), tmp_path / "grown.safetensors")
    assert torch.equal(growkit.load(tmp_path / "grown.safetensors", model)(x), grown(x))


@pytest.mark.parametrize("name", ["resnet", "LlamaForCausalLM"])
def test_lower_precision_that_the_user_set_holds_no_group_and_stays(name):
    model, x = MODELS[name]()
    expected, (model, x) = count_parameters(growkit.expand(model.eval(), x, 4)), moved(model, x)
    with torch.backends.flags(fp32_precision="tf32"), torch.autocast(DEVICE, torch.bfloat16):
        assert count_parameters(growkit.expand(model, x, 4)) == expected
        assert torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.is_autocast_enabled(DEVICE)


def test_the_seed_alone_decides_the_new_weights():
    model, x = moved(llama(), IDS)
    first = growkit.expand(model, x, 8, seed=3)
    torch.manual_seed(7)
    second, drawn = growkit.expand(model, x, 8, seed=3), torch.rand(4, device=DEVICE)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    torch.manual_seed(7)
    assert torch.equal(drawn, torch.rand(4, device=DEVICE))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs two devices")
def test_an_example_on_another_device_is_refused_with_the_cause():
    with pytest.raises(growkit.GrowkitError, match=r"(?i)cuda"):
        growkit.expand(small_cnn().to(DEVICE), images(), 2)


def test_the_memory_format_stays():
    model, x = moved(small_cnn(), images())
    grown = growkit.expand(model.to(memory_format=torch.channels_last), x, 2)
    assert grown[3].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", ["fused", "foreach", *["capturable"] * (DEVICE == "cuda")])
@pytest.mark.parametrize("grow", ["expand", "deepen"])
def test_only_new_entries_train_under_a_loss_scale(grow, kind):
    model, x = moved(llama(), IDS)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), **{kind: True}), torch.amp.GradScaler(DEVICE)

    def losses():
        for _ in range(6):
            with torch.autocast(DEVICE, torch.float16):
                loss = model.train()(x, labels=x).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield loss.item()

    earlier = list(losses())
    getattr(growkit, grow)(model, x, 2, optimizer=optimizer, inplace=True)
    growkit.freeze_old(model, optimizer)
    before = copy.deepcopy(dict(model.named_parameters()))
    first, *_, last = losses()
    assert last < first < earlier[0]
    for name, is_new in growkit.new_entries(model).items():
        assert torch.equal(model.get_parameter(name)[~is_new], before[name][~is_new])


@pytest.mark.parametrize("backend", [None, "inductor" if DEVICE == "cuda" else "eager"])
def test_every_block_of_a_schedule_joins_under_autocast(backend):
    model, x = moved(llama(), IDS)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    schedule = growkit.GrowthSchedule(model, x, 40)
    run = torch.compile(model, backend=backend) if backend else model
    for step in range(40):
        schedule.begin_step(step, optimizer)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = run(x, labels=x).loss
        loss.backward()
        optimizer.step()
    assert loss < 1.5 and all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["SparseGrow", "RoutedSparseGrow", "ProjectedSparseGrow"])
def test_each_sparse_variant_answers_with_the_classes_that_it_learned_after_a_growth(kind, tmp_path):
    model = small_cnn().to(DEVICE)
    options = {} if kind == "ProjectedSparseGrow" else {"density": 0.4, "ramp_steps": 20}
    sparse = getattr(growkit, kind)(model, torch.optim.SGD(model.parameters(), 0.03, 0.9), **options)
    for classes in ([0, 1], [2, 3]):
        labels = torch.tensor(classes, device=DEVICE).repeat(16)
        x = (2 * torch.randn(4, 3, 1, 1))[labels.cpu()].add(images(batch=32)).to(DEVICE)
        for _ in range(60):
            sparse.optimizer.zero_grad()
            (cross_entropy(model(x), labels) + sparse.penalty()).backward()
            sparse.optimizer.step()
        sparse.end_task([(x, labels)])
        sparse.expand(x, 4)
    sparse.save(tmp_path / "state.safetensors")
    assert sparse.export().eval()(x).argmax(1).unique().tolist() in ([2], [3], [2, 3])


@pytest.mark.parametrize("shard", ["8KB", "1GB"], ids=["streamed", "in memory"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "step", [growkit.Widen(channels=8), growkit.Deepen(blocks=1), growkit.Experts(experts=4)], ids=type
)
def test_a_folder_grows_on_the_device(step, dtype, shard, tmp_path):
    (model := llama().to(dtype)).save_pretrained(tmp_path / "old", max_shard_size=shard)
    expand_source(str(tmp_path / "old"), [step], tmp_path / "new", device=DEVICE)
    grown = growkit.load(tmp_path / "new")
    assert count_parameters(grown) > count_parameters(model)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    expected = result(model.eval().float(), IDS)
    torch.testing.assert_close(result(grown.eval().float(), IDS), expected, atol=tolerance, rtol=0)


def test_a_routed_model_reads_patches_on_the_device():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    )
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.03)
    sparse = growkit.RoutedSparseGrow(model, optimizer, density=0.4, ramp_steps=1, router="networks")
    labels = torch.arange(4).repeat_interleave(40)
    x = 2 * torch.randn(4, 3, 12, 12)[labels] + torch.randn(160, 3, 12, 12)
    for batch, y in zip(x.to(DEVICE).chunk(2), labels.to(DEVICE).chunk(2), strict=True):
        cross_entropy(model(batch), y).backward()
        optimizer.step()
        sparse.end_task([(batch, y)])
    assert (
        sparse.routes.patches
        and (sparse.export().route(x.to(DEVICE)).cpu() == labels // 2).float().mean() > 0.9
    )
