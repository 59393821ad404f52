"""The models that users stored with a release open whole, and go on growing and training."""

import functools

import diffusers
import pytest
import timm
import torch
import transformers
from pinned_models import DEEPENINGS, GROWTHS, PIXELS, ROWS, Lit, Residual, fit, network, new_entries, train
from releases import pinned, succeeds
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel

import growkit

check_same = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture
def results(path):
    return load_file(path.with_name("results.safetensors"))


def check_record(model, results, name):
    """Release 0.1.0 kept no record of new entries."""
    if f"{name}/new" in results:
        assert torch.equal(new_entries(model), results[f"{name}/new"])


def open_model(path, make):
    return torch.load(path, weights_only=False) if path.suffix == ".pickle" else growkit.load(path, make())


@pinned(*(f"{name}.safetensors" for name in GROWTHS), "chain", "chain.pickle")
def test_each_kind_of_widening(path, results, tmp_path):
    model, x, expected = (
        open_model(path, network),
        *(results[f"{path.stem}/{k}"] for k in ("input", "output")),
    )
    check_same(model(x), expected)
    check_record(model, results, path.stem)
    growkit.save(wider := growkit.expand(model, x, 1, strict=True), tmp_path / "wider.safetensors")
    assert wider[0].out_channels == model[0].out_channels + 1
    check_same(growkit.load(tmp_path / "wider.safetensors", network())(x), expected)


@pinned(*(f"{name}.safetensors" for name in DEEPENINGS), "long-chain.pickle")
def test_each_kind_of_deepening(path, results, tmp_path):
    model, expected = open_model(path, Residual), results[f"{path.stem}/output"]
    check_same(model(ROWS), expected)
    check_record(model, results, path.stem)
    growkit.save(deeper := growkit.deepen(model, ROWS, 1), tmp_path / "deeper.safetensors")
    assert len(deeper.blocks) == len(model.blocks) + 1
    check_same(growkit.load(tmp_path / "deeper.safetensors", Residual())(ROWS), expected)


@pinned("chain.pickle")
def test_a_pickled_model_has_its_report(path):
    report = growkit.report(torch.load(path, weights_only=False))
    assert report.strategy == "widen" and report.groups[0].granularity == 1
    assert f"{report.parameters_after:,}" in str(report)


@pinned("frozen.safetensors", "frozen.pickle")
def test_a_frozen_model_goes_on_training_only_its_new_entries(path, results):
    def weights():
        return torch.cat([parameter.detach().flatten() for _, parameter in sorted(model.named_parameters())])

    model = open_model(path, Residual)
    check_same(model(ROWS), results["frozen/output"])
    before = weights()
    growkit.freeze_old(model)
    train(model.train(), torch.optim.AdamW(model.parameters()), ROWS)
    has_moved = weights() != before
    assert has_moved.any() and not has_moved[~results["frozen/new"]].any()


@pinned("bfloat16.safetensors")
def test_16_bit_weights(path, results):
    model = growkit.load(path, network())
    assert model[0].weight.dtype == torch.bfloat16
    check_same(model.float()(results["chain/input"]), results["bfloat16/output"])


@pinned("training.safetensors")
def test_a_carried_optimizer_trains_on(path, results):
    model = growkit.load(path, network())
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(torch.load(path.with_name("optimizer.pt")))
    train(model, optimizer, results["training/input"])
    check_same(model(results["training/input"]), results["training/output"])


@pinned("native*", "llama*.safetensors", "not-native", "sharded*")
def test_language_models(path, results, tmp_path):
    check_same((model := growkit.load(path))(results["ids"]).logits, results["logits"])
    check_record(model, results, path.name)
    succeeds("expand", path, "-n", 2, "-o", tmp_path / "new")
    load = growkit.load if path.name == "not-native" else transformers.AutoModelForCausalLM.from_pretrained
    check_same(load(tmp_path / "new")(results["ids"]).logits, results["logits"])


@pinned("timm", "timm-not-native")
def test_timm_folders(path, results, tmp_path):
    check_same((model := growkit.load(path))(PIXELS), results["timm/output"])
    assert growkit.new_entries(model)["blocks.1.mlp.fc1.weight"].all()
    succeeds("expand", path, "--blocks", 1, "-o", new := tmp_path / "new")
    model = (
        timm.create_model(f"local-dir:{new}", pretrained=True) if path.name == "timm" else growkit.load(new)
    )
    assert len(model.blocks) == 3
    check_same(model.eval()(PIXELS), results["timm/output"])


@pinned("timm-labels.safetensors")
def test_named_classes(path, results):
    model = growkit.load(path)
    assert list(model.pretrained_cfg["label_names"]) == ["cat", "dog", "fox"]
    check_same(model(PIXELS)[:, :2], results["timm/output"])


@pinned("edited.safetensors")
def test_edits_besides_growth(path, results):
    model = growkit.load(path)
    assert (model.head[0].p, model.pos_drop.p) == (0.25, 0.125)
    check_same(model(PIXELS), results["edited/output"])


@pinned("diffusers")
def test_a_diffusers_folder(path, results, tmp_path):
    check_same((model := growkit.load(path))(PIXELS).sample, results["diffusers/output"])
    assert new_entries(model).any()
    succeeds("expand", path, "-n", 2, "-o", tmp_path / "new")
    check_same(
        diffusers.AutoencoderKL.from_pretrained(tmp_path / "new")(PIXELS).sample, results["diffusers/output"]
    )


@pinned("last.pt")
def test_a_training_checkpoint_resumes_and_grows_again(path, results, tmp_path):
    succeeds("expand", path, "--model", "pinned_models:Residual", "-n", 1, "-o", tmp_path / "again.pt")
    for file in (path, tmp_path / "again.pt"):
        model, stored = growkit.load(file, Residual()), torch.load(file)
        optimizer, average = torch.optim.AdamW(model.parameters()), AveragedModel(model)
        optimizer.load_state_dict(stored["optimizer"])
        average.load_state_dict(stored["ema"])
        check_same((model(ROWS), average(ROWS)), (results["last/output"], results["last/average"]))
        train(model, optimizer, ROWS)
        assert optimizer.state[model.stem.weight]["step"] == 6 and stored["epoch"] == 3


@pytest.mark.filterwarnings("ignore")
@pinned("lightning.ckpt")
def test_a_lightning_checkpoint_resumes(path, results):
    for module in (growkit.load(path, Lit()), Lit.load_from_checkpoint(path).eval()):
        check_same(module(ROWS), results["lightning/output"])
    assert fit(module, 2, ckpt_path=path).global_step == 4


@pinned("trainer")
def test_a_trainers_checkpoint_grows_again(path, results, tmp_path):
    succeeds("expand", path, "--blocks", 1, "-o", new := tmp_path / "new")
    for folder in (path, new):
        check_same((model := growkit.load(folder))(results["ids"]).logits, results["trainer/output"])
        states = torch.load(folder / "optimizer.pt")["state"].values()
        assert sorted(s["exp_avg"].shape for s in states) == sorted(p.shape for p in model.parameters())
