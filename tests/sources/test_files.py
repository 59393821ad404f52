"""Checkpoints as people really have them: each loads as the clean file does, or names its fault."""

import argparse
import json

import pytest
import torch
from safetensors.torch import save_file
from support import same_state, small_cnn

import growkit


@pytest.fixture
def state():
    return dict(small_cnn().state_dict())


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


def check_loads(path, state):
    assert same_state(growkit.load(path, small_cnn()).state_dict(), state)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "model.", "module._orig_mod.", "student.net."]
)
def test_a_common_prefix(prefix, state, tmp_path):
    save_file(prefixed(state, prefix), tmp_path / "a.safetensors")
    check_loads(tmp_path / "a.safetensors", state)


def test_without_batch_counters(state, tmp_path):
    save_file({key: t for key, t in state.items() if "num_batches" not in key}, tmp_path / "a.safetensors")
    check_loads(tmp_path / "a.safetensors", state)


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".bin", ".ckpt", ".pth.tar"])
@pytest.mark.parametrize("keys", [(), ("state_dict",), ("model",), ("anything",), ("run", "weights")])
def test_weights_under_any_key(suffix, keys, state, tmp_path):
    content = state
    for key in reversed(keys):
        optimizer = {"state": {0: {"momentum_buffer": torch.ones(2, 2)}}}
        content = {key: content, "epoch": 3, "loss": torch.tensor(0.1), "optimizer": optimizer}
        content["args"] = argparse.Namespace(lr=0.1)
    torch.save(content, tmp_path / f"a{suffix}")
    check_loads(tmp_path / f"a{suffix}", state)


def test_the_old_torch_format(state, tmp_path):
    torch.save(state, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    check_loads(tmp_path / "a.pth", state)


def test_the_model_is_preferred_to_its_average_and_two_unknown_sets_are_refused(state, tmp_path):
    torch.save({"ema": small_cnn().state_dict(), "model": state}, tmp_path / "a.pt")
    check_loads(tmp_path / "a.pt", state)
    torch.save({"teacher": state, "student": state}, tmp_path / "a.pt")
    with pytest.raises(growkit.GrowkitError, match="teacher, student"):
        growkit.load(tmp_path / "a.pt", small_cnn())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_stay(dtype, state, tmp_path):
    state = {key: t.to(dtype) if key.startswith("0.") else t for key, t in state.items()}
    save_file(state, tmp_path / "a.safetensors")
    check_loads(tmp_path / "a.safetensors", state)


def write_shards(folder, state):
    places = {key: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, key in enumerate(state)}
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), "utf-8-sig")


def test_shards_and_a_missing_one(state, tmp_path):
    write_shards(tmp_path, state)
    check_loads(tmp_path, state)
    with pytest.raises(growkit.GrowkitError, match="missing from the file"):
        growkit.load(tmp_path / "model-00001-of-00002.safetensors", small_cnn())
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(growkit.GrowkitError, match="shard model-00002-of-00002"):
        growkit.load(tmp_path, small_cnn())


@pytest.mark.parametrize("name", ["../a.safetensors", "{outside}", "model.safetensors.index.json"])
def test_an_index_cannot_leave_its_folder(name, state, tmp_path):
    save_file(state, outside := tmp_path / "a.safetensors")
    (folder := tmp_path / "model").mkdir()
    places = dict.fromkeys(state, name.format(outside=outside))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(growkit.GrowkitError, match="not a weights file in its folder"):
        growkit.load(folder, small_cnn())


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS"),
        (lambda data: b"\n<!DOCTYPE html><html><body>404</body></html>", "web page"),
        (lambda data: b"Entry not found", "not a checkpoint"),
    ],
)
def test_a_file_that_is_not_weights(suffix, spoil, message, state, tmp_path):
    path = tmp_path / f"a{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(state, path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.load(path, small_cnn())


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickled_object_is_never_run(tmp_path):
    for content in (small_cnn(), {"model": Payload(tmp_path / "ran")}):
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(growkit.GrowkitError, match="state_dict"):
            growkit.load(tmp_path / "a.pt", small_cnn())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s | {"0.weight": s["0.weight"].to(torch.int8)}, "quantised"),
        (lambda s: s | {"0.weight": s["0.weight"].to(torch.float8_e4m3fn)}, "quantised"),
        (lambda s: {"7.qweight": torch.ones(3, 5, dtype=torch.int32)}, "quantised"),
        (lambda s: s | {"3.bias": s["3.bias"].index_fill(0, torch.tensor(1), torch.nan)}, "NaN in 3.bias"),
        (lambda s: {f"base_model.7.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}, "LoRA adapter"),
        (lambda s: s | {"spare.weight": torch.ones(1)}, "not in the model: spare.weight"),
        (lambda s: {key: t for key, t in s.items() if key != "7.bias"}, "missing from the file: 7.bias"),
    ],
)
def test_weights_that_are_not_the_whole_model(change, message, state, tmp_path):
    save_file(change(state), tmp_path / "a.safetensors")
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.load(tmp_path / "a.safetensors", small_cnn())


def test_a_link_to_a_blob_in_a_folder_with_spaces_and_accents(state, tmp_path):
    (folder := tmp_path / "mes modèles [v2]").mkdir()
    save_file(state, tmp_path / "0a1b2c")
    (folder / "model.safetensors").symlink_to("../0a1b2c")
    check_loads(folder, state)
    growkit.save(small_cnn(), folder / "model.safetensors")
    (tmp_path / "0a1b2c").rename(tmp_path / "blob.safetensors")
    check_loads(tmp_path / "blob.safetensors", state)
