"""What people do next with a grown model."""

import copy

import pytest
import torch
from checks import output_difference, randomise
from ranks import on_ranks
from support import images, small_cnn
from sweep_transformers import tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import growkit

GROWTHS = [{"channels": 3}, {"strategy": "lateral"}, {"strategy": "depth"}]
IDS = torch.randint(3, 96, (4, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=GROWTHS, ids=lambda options: options.get("strategy", "widen"))
def grown(request):
    model = growkit.expand(randomise(small_cnn(), images()), images(), **request.param)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # So that a lost layer would show.
    return model


def test_compile_makes_one_graph(grown):
    x = images()
    torch.testing.assert_close(torch.compile(grown, backend="aot_eager", fullgraph=True)(x), grown(x))


def test_export(grown):
    x = images()
    torch.testing.assert_close(torch.export.export(grown, (x,)).module()(x), grown(x))


def test_onnx(grown):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    x = images()
    (output,) = torch.onnx.export(grown, (x,), verbose=False)(x)
    torch.testing.assert_close(output, grown(x), rtol=1e-4, atol=1e-4)


def test_the_transformers_trainer_trains_the_new_channels(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    model = growkit.expand(tiny("LlamaForCausalLM"), IDS, 8)
    settings = TrainingArguments(
        tmp_path, max_steps=3, save_steps=3, use_cpu=True, report_to=[], disable_tqdm=True
    )
    Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert model.model.embed_tokens.weight[IDS[0, 0], 64:].all()
    assert output_difference(model.eval(), growkit.load(tmp_path / "checkpoint-3"), IDS) == 0


def test_lora_reaches_the_new_channels():
    peft = pytest.importorskip("peft")
    model = growkit.expand(tiny("LlamaForCausalLM"), IDS, 8)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam(adapted.parameters(), 1e-3)
    for _ in range(2):
        adapted(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert adapted.merge_and_unload().model.layers[0].mlp.down_proj.weight[:, 80:].all()


def sharded_step(rank, file):
    plain, x = growkit.load(file, small_cnn()), images()
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)))
    for model in (plain, sharded):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return sharded[3].weight.full_tensor(), plain[3].weight


def test_a_grown_model_trains_under_fsdp_as_it_does_alone(tmp_path):
    growkit.save(growkit.expand(small_cnn(), images(), 3), tmp_path / "wide.safetensors")
    torch.testing.assert_close(*on_ranks(2, sharded_step, tmp_path / "wide.safetensors")[0])
