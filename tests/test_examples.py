"""The scripts in examples/, at toy size."""

import runpy
from pathlib import Path

import pytest
from PIL import Image
from sweep_transformers import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, ResNetConfig, ResNetForImageClassification

ROOT = Path(__file__).parents[1]


def scripts(name):
    """Today's script, and those of the releases where they differ from it."""
    files = [*sorted(ROOT.glob(f"tests/released/*/programs/examples/{name}")), ROOT / "examples" / name]
    distinct = {file.read_text(): file for file in files}.values()
    return pytest.mark.parametrize("script", distinct, ids=lambda file: str(file.parent.relative_to(ROOT)))


def run(script, *arguments):
    runpy.run_path(str(script))["main"](list(map(str, arguments)))


@pytest.mark.filterwarnings("ignore")
@scripts("adapt_with_new_blocks.py")
def test_every_way_to_adapt_lowers_the_loss_on_the_new_text(script, tmp_path, capsys):
    words = Tokenizer(models.WordLevel({"?": 3, "new": 4, "old": 5, "text": 6}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny("LlamaForCausalLM").save_pretrained(tmp_path)
    for name in ("new", "old"):
        (tmp_path / name).write_text(f"{name} text " * 300)
    options = ["--model", tmp_path, "--steps=5", "--length=8"]
    run(script, tmp_path / "new", tmp_path / "old", *options)
    before, *after = (float(line.split("|")[4]) for line in capsys.readouterr().out.splitlines()[2:])
    assert len(after) == 3 and max(after) < before


@scripts("train_for_less.py")
def test_a_scheduled_model_learns(script, capsys):
    run(script, __file__, "--steps=20", "--width=16")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] - 0.5


@scripts("keep_learning.py")
def test_photos_of_both_lessons_get_their_labels(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    ResNetForImageClassification(config).save_pretrained("model")
    for folder in map(Path, ("photos/1/red", "photos/1/blue", "photos/2/green")):
        folder.mkdir(parents=True)
        for number in range(6):
            image = Image.new("RGB", (16, 16), folder.name)
            image.putpixel((number, number), (255, 255, 255))
            image.save(folder / f"{number}.png")
    run(script, "photos/1", "photos/2", "--photos=photos", "--model=model", "--image-size=16")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if ".png" in line]
    assert len(rows) == 18 and all(Path(path).parent.name == label for path, label, _ in rows)
