"""A hub id gives the files that the model's own library would take. The hub is a folder here."""

import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from support import same_state
from sweep_transformers import tiny

import growkit
from growkit.integrations.hub import is_hub_id


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each revision is a folder of its name."""

    def download(name, revision, allow_patterns, ignore_patterns):
        root = tmp_path / (revision or "main")
        files = [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
        for file in filter_repo_objects(
            files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / file, tmp_path / "cache" / file)
        return tmp_path / "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path


def cached(hub):
    return {
        file.relative_to(hub / "cache").as_posix() for file in (hub / "cache").rglob("*") if file.is_file()
    }


def test_a_download_brings_one_set_of_weights_and_the_models_own_files(hub):
    tiny("BertModel").save_pretrained(hub / "main", max_shard_size="200KB")
    wanted = {file.name for file in (hub / "main").iterdir()}
    wanted |= {"README.md", "NOTICE", "vocab.txt", "1_Pooling/config.json", "2_Dense/model.safetensors"}
    others = {"pytorch_model.bin", "model-00001-of-00002.fp16.safetensors", "onnx/config.json", "train.json"}
    for file in (hub / "main" / name for name in wanted | others):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    growkit.load("someone/encoder")
    assert cached(hub) == wanted


@pytest.mark.parametrize(
    ("name", "place", "variant"),
    [
        ("someone/model@v1.1", "v1.1", None),
        ("someone/model@refs/pr/3/text_encoder", "refs/pr/3/text_encoder", None),
        ("hf://someone/model/parts/first/model.fp16.safetensors", "main/parts/first", "fp16"),
    ],
)
def test_a_revision_a_subfolder_or_a_variant_can_be_named(name, place, variant, hub):
    tiny("GPT2Model").save_pretrained(hub / "main")
    torch.nn.init.normal_((model := tiny("GPT2Model")).wte.weight)
    model.save_pretrained(hub / place, variant=variant)
    assert same_state(growkit.load(name).state_dict(), model.state_dict())
    assert len(cached(hub)) == 2


def test_a_repository_with_only_a_variant_says_how_to_name_it(hub):
    tiny("GPT2Model").save_pretrained(hub / "main", variant="fp16")
    with pytest.raises(growkit.GrowkitError, match=r"hf://someone/model/model\.fp16\.safetensors"):
        growkit.load("someone/model")


def test_offline_a_cache_that_lacks_only_what_no_loader_needs_will_do(tmp_path, monkeypatch):
    def download(*arguments, **options):
        error = OSError("README.md is missing")
        error.snapshot_path = str(tmp_path)
        raise error

    (model := tiny("GPT2Model")).save_pretrained(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert same_state(growkit.load("someone/model").state_dict(), model.state_dict())


def test_a_gated_model_is_called_so(monkeypatch):
    def download(*arguments, **options):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(growkit.GrowkitError, match="is gated: accept its terms"):
        growkit.load("someone/model")


@pytest.mark.parametrize("name", ["runs/best.pt", "a/b/model.safetensors", "best@2.pt", "./model", "/a/b"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    assert not is_hub_id(name)
