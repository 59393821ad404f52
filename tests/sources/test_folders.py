"""What a grown folder keeps, and folders and files as people really have them."""

import codecs
import datetime
import json
import resource
import socket
import threading
from pathlib import Path

import numpy
import psutil
import pytest
import timm
import torch
import transformers
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from safetensors.torch import load_file, save_file
from support import mlp, same_state
from sweep_transformers import tiny

import growkit
from growkit import limits
from growkit.api.compare import compare_sources
from growkit.store.files import atomic, claimed


def expand(source, *options, status=0):
    result = CliRunner().invoke(command, ["expand", *map(str, (source, *options))], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def edit(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | entries))


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    tried = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: tried.append(arguments) or [])
    yield
    assert tried == []


@pytest.mark.parametrize("way", ["whole", "shards", "lateral"])
def test_a_folder_keeps_what_is_true_and_names_the_rest(way, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    tiny("LlamaForCausalLM").save_pretrained(old, max_shard_size="100KB" if way == "shards" else "1GB")
    (old / "generation_config.json").unlink()
    edit(old / "config.json", num_beams=3, temperature=0.5)
    kept = [
        "NOTICE",
        "USE_POLICY.md",
        "README.md",
        "additional_chat_templates/tools.jinja",
        "tokenizer/vocab.txt",
    ]
    stale = ["tf_model.h5", "onnx/", "checkpoint-5/", "optimizer.pt", "modeling.py"]
    stale += ["dev.json", "corpus.txt", "train_labels.txt", "answers.md", "secrets.yaml", "samples/"]
    put(old, {name + "config.json" * name.endswith("/"): "{}" for name in kept + stale})
    put(old, {"tokenizer_config.json": {"name_or_path": "/home/me/run", "model_max_length": 9}})
    (tmp_path / "private").write_text("not the model's")
    (old / "notes.txt").symlink_to(tmp_path / "private")
    said = expand(old, *(("--strategy", "Lateral") if way == "lateral" else ("-n", 8)), "-o", new)
    assert [name for name in kept if not (new / name).is_file()] == []
    assert [name for name in [*stale, "notes.txt"] if (new / name).exists() or name not in said] == []
    assert json.loads((new / "tokenizer_config.json").read_text()) == {"model_max_length": 9}
    settings = transformers.GenerationConfig.from_pretrained(new)
    assert (settings.num_beams, settings.temperature) == (3, 0.5)


def test_the_layers_after_a_sentence_encoder_take_its_new_width(tmp_path):
    old, new, weight = tmp_path / "old", tmp_path / "new", torch.randn(5, 128)
    tiny("LlamaModel").save_pretrained(old)
    put(
        old,
        {
            "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")],
            "1_Pooling/config.json": {"word_embedding_dimension": 64},
            "2_Dense/config.json": {"in_features": 128, "out_features": 5},
        },
    )
    save_file({"linear.weight": weight}, old / "2_Dense" / "model.safetensors")
    expand(old, "--outputs", 8, "-o", new)
    width = transformers.AutoConfig.from_pretrained(new).hidden_size
    assert json.loads((new / "1_Pooling/config.json").read_text())["word_embedding_dimension"] == width > 64
    assert json.loads((new / "2_Dense/config.json").read_text())["in_features"] == 2 * width
    pooled, wider = torch.randn(2, width), load_file(new / "2_Dense" / "model.safetensors")["linear.weight"]
    torch.testing.assert_close(wider @ pooled.flatten(), weight @ pooled[:, :64].flatten())
    assert "no room for its layers" in expand(old, "--blocks", 1, "-o", tmp_path / "a.safetensors", status=1)
    assert compare_sources(old, new, None, ()).passes()
    save_file({"linear.weight": -wider}, new / "2_Dense" / "model.safetensors")
    assert compare_sources(old, new, None, ()).others == ["the layers of sentence-transformers"]


def test_a_timm_folder_keeps_its_labels_and_preprocessing_in_one_file(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay={"std": (0.4, 0.5, 0.6)})
    timm.models.save_for_hf(model, tmp_path / "old", {"label_names": ["a", "b"]}, safe_serialization=True)
    expand(tmp_path / "old", "--outputs", 1, "--input-shape", "1X3X32X32")
    settings = growkit.load(tmp_path / "old-grown.safetensors").pretrained_cfg
    assert (settings["label_names"], settings["std"]) == (["a", "b", "LABEL_2"], (0.4, 0.5, 0.6))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"backbone": "someone/resnet", "use_timm_backbone": False}, "nothing outside"),
        ({"backbone": "resnet18", "use_timm_backbone": False}, "offline"),
        ({"backbone_config": {"model_type": "timm_backbone", "backbone": "hf-hub:a/b"}}, "nothing outside"),
        ({"encoder_layers": 10**9}, "the limit is 10,000"),
        ({"backbone_config": {"model_type": "resnet", "depths": [10**8]}}, "the limit is 10,000"),
        ({"d_model": 2**20, "backbone_config": {"model_type": "resnet"}}, "far larger"),
    ],
)
def test_a_config_reaches_for_nothing_remote_or_absurd(entries, message, tmp_path):
    put(tmp_path, {"config.json": {"model_type": "detr", **entries}})
    save_file(mlp(3, 4).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.load(tmp_path)


@pytest.mark.parametrize("name", ["Gpt2LMHeadModel", "GPT2WithLMHeadModel"])
def test_a_folder_from_an_old_version_and_another_system_loads(name, tmp_path):
    (model := tiny("GPT2LMHeadModel")).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", architectures=[name], limit={"__float__": "Infinity"})
    edit(tmp_path / "generation_config.json", max_new_tokens=4)
    for file in list(tmp_path.iterdir()):
        file.write_bytes(codecs.BOM_UTF8 * (file.suffix == ".json") + file.read_bytes())
        file.rename(file.with_name(file.name.upper()))
    growkit.save(growkit.load(tmp_path), tmp_path / "ONE.SAFETENSORS")
    loaded = growkit.load(tmp_path / "ONE.SAFETENSORS")
    assert same_state(loaded.state_dict(), model.state_dict())
    assert (loaded.config.limit, loaded.generation_config.max_new_tokens) == (float("inf"), 4)


def test_values_beside_the_weights_are_passed_over(tmp_path):
    beside = {
        "best": numpy.float32(0.5),
        "curve": numpy.arange(3),
        "out": Path("a"),
        "at": datetime.date.today(),
    }
    torch.save({"model": (model := mlp(3, 4)).state_dict(), **beside}, tmp_path / "best.PTH")
    assert same_state(growkit.load(tmp_path / "best.PTH", mlp(3, 4)).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
def test_a_link_stays_a_link(name, tmp_path):
    (link := tmp_path / name).symlink_to(real := tmp_path / "elsewhere" / name)
    growkit.save(model := mlp(3, 4), link)
    assert link.is_symlink()
    assert same_state(growkit.load(real, mlp(3, 4)).state_dict(), model.state_dict())


def test_a_second_writer_is_refused_and_loses_the_first_nothing(tmp_path):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path / "old")
    said, target = [], tmp_path / "new.safetensors"
    with claimed(target):
        other = threading.Thread(
            target=lambda: said.append(expand(tmp_path / "old", "-n", 8, "-o", target, status=1))
        )
        other.start()
        other.join()
    assert "another process is writing" in said[0]
    with (
        pytest.raises(growkit.GrowkitError, match="in the meantime"),
        atomic(target, overwrite=False) as file,
    ):
        file.write_text("second")
        target.write_text("first")
    assert target.read_text() == "first"


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", "max current"),
        ("3:memory:/job/step", "memory/job", "limit_in_bytes usage_in_bytes"),
    ],
)
def test_a_control_group_limits_the_memory(line, folder, names, tmp_path):
    sizes = {
        f"{folder}/memory.{name}": size for name, size in zip(names.split(), ("900", "500"), strict=True)
    }
    cached = {
        f"{folder}/memory.stat": "inactive_file 30\ntotal_inactive_file 30",
        "job/step/memory.max": "max",
    }
    put(tmp_path, {"own": line, **sizes, **cached})
    assert list(limits._left_in_cgroups(tmp_path, tmp_path / "own")) == [430]


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux's resource limits")
def test_the_limit_of_the_process_counts():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, before[1]))
    try:
        free = limits.free_memory()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert 0 < free <= 1.1e8
