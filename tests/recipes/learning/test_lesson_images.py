"""What a lesson takes its images from, and that each counts once."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from growkit.recipes.learning.photos import find_photos
from photo_support import own_model, photograph
from PIL import Image
from pin_classifier import convolutions, paint
from run_support import call
from torchvision import datasets, transforms

import growkit
from growkit import GrowkitError, recipes

KINDS = ["lime", "plum"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lesson(data, earlier=None, **options):
    start = {"model": earlier.path, "architecture": own_model()} if earlier else {"model": own_model()}
    out = f"{len(list(Path().glob('*.safetensors')))}.safetensors"
    return recipes.learn(data, out=out, **{"method": None if earlier else "lda", **start, **options})


def totals(report):
    return {row.name: row.total_images for row in report.classes}


def save_again(source, target):
    Path(target).mkdir(parents=True, exist_ok=True)
    for file in list(Path(source).glob("*.png")):
        Image.open(file).save(Path(target, f"{file.stem}.tga"))


@pytest.mark.parametrize("method", ["lda", "grow"])
def test_copies_in_one_lesson_count_once(method):
    photograph(Path("in"), KINDS, 10)
    save_again("in/lime", "in/lime")
    shutil.copytree("in/plum", "in/plum/backup")
    report = lesson("in", method=method)
    assert totals(report) == {"lime": 10, "plum": 10}
    assert report.classes[0].held_out > 0


def test_images_of_an_earlier_lesson_count_once_and_keep_their_class():
    first = lesson(photograph(Path("in"), KINDS, 10))
    assert totals(lesson("in", first)) == totals(first)
    photograph(Path("next"), ["lime"], 3)
    save_again("in/lime", "next/lime")
    save_again("in/plum", "next/damson")
    report = lesson("next", first)
    assert totals(report) == {"lime": 13, "plum": 10}
    assert "of 'damson' were learned before as 'plum'" in " ".join(report.notes)


def test_a_file_that_knows_only_some_of_its_images_refuses_them():
    path = Path(__file__).parents[2] / "released/0.2.0/classifiers/lda.safetensors"
    with pytest.raises(GrowkitError, match="only the new images"):
        recipes.learn(paint(Path("in"), ["cherry"], 0), path, "out.safetensors", architecture=convolutions())


@pytest.mark.parametrize("beside", [{"Val/lime": "lemon", "masks": "cherry"}, {"holdout/lime": "lemon"}, {}])
def test_of_a_data_sets_root_the_training_split_is_learned(beside):
    photograph(Path("set"), {"train/lime": "lime", "train/plum": "plum", **beside}, 2)
    assert [(photo.label, photo.source.parts[1]) for photo in find_photos("set").items[::2]] == [
        ("lime", "train"),
        ("plum", "train"),
    ]


def test_a_class_may_be_called_train_and_stray_things_are_no_class():
    photograph(
        Path("in"), {"train/steam": "lime", "car": "plum", "#recycle": "lemon", "car/@eaDir": "cherry"}, 2
    )
    Path("in/car/all").symlink_to(Path("in").absolute())
    Path("in/car/raw.CR2").write_text("raw")
    photos = find_photos("in")
    assert [photo.label for photo in photos.items] == ["car", "car", "train", "train"]
    assert "raw.CR2" in photos.notes[0]


TABLE = 'path,label\nin/lime/0.png,grün\nin/plum/0.png,"plum, ripe"\nin/plum/1.png,\nin/gone.png,grün\n'


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        unicodedata.normalize("NFD", TABLE).replace(" ripe", "\xa0ripe"),
        "\ufeff" + TABLE.replace("\n", "\r\n").replace("/", "\\").replace("path,label", '"Path", Label '),
        "sep=;\nOur photos;\n;\n" + TABLE.replace("g,", "g;").replace("h,", "h;").replace('"', "") + ";\n",
        "".join(
            f"{n}\t{line}\n"
            for n, line in enumerate(TABLE.replace("g,", "g\t").replace("h,", "h\t").splitlines())
        ),
    ],
)
def test_labels_from_a_table_as_spreadsheets_save_it(text):
    photograph(Path("set/in"), KINDS, 2)
    Path("set/labels.csv").write_bytes(text.encode())
    photos = find_photos("set/labels.csv")
    assert [(photo.source.parts[-2], photo.label) for photo in photos.items] == [
        ("lime", "grün"),
        ("plum", "plum, ripe"),
    ]
    assert "gone.png" in str(photos.skipped) and "no label" in photos.notes[0]


@pytest.mark.parametrize(("text", "message"), [("file,name\n", "header"), (TABLE.replace('"', ""), "line 3")])
def test_an_ambiguous_table_is_refused(text, message):
    Path("labels.csv").write_text(text)
    with pytest.raises(GrowkitError, match=message):
        find_photos("labels.csv")


def test_a_dataset_and_images_in_memory_give_what_their_files_give():
    folder = photograph(Path("in"), KINDS, 6)
    tensors = datasets.ImageFolder(folder, transforms.ToTensor())
    models = [
        growkit.load(lesson(data).path, own_model())
        for data in (folder, torch.utils.data.Subset(tensors, range(12)))
    ]
    assert models[1].classes == KINDS
    torch.testing.assert_close(models[1].centre, models[0].centre, rtol=0.01, atol=0.01)

    image = Image.open("in/plum/0.png")
    (expected,) = recipes.predict(models[0], "in/plum/0.png")
    for given in (
        image,
        np.array(image),
        tensors[6][0],
        tensors[6][0][None],
        [transforms.PILToTensor()(image)],
    ):
        assert recipes.predict(models[0], given) == [("0", *expected[1:])]
    with pytest.raises(GrowkitError, match="Normalize"):
        lesson([(tensors[0][0] * 4 - 2, 0)])


def test_deep_images_that_differ_only_in_brightness_are_told_apart():
    random = np.random.default_rng(0)
    for name, level in (("cold", 290), ("warm", 310)):
        Path("in", name).mkdir(parents=True)
        for number in range(10):
            Image.fromarray(random.normal(level, 2, (16, 16)).astype(np.float32)).save(
                f"in/{name}/{number}.tif"
            )
    assert lesson("in").accuracy == 1


def test_a_lack_of_memory_is_called_that():
    model = own_model()
    model[0].register_forward_hook(lambda *_: torch.empty(2**55))
    with pytest.raises(GrowkitError, match="memory ran out"):
        lesson(photograph(Path("in"), KINDS, 2), model=model)


def test_a_language_model_is_not_told_to_take_lessons():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=4, n_head=1, n_layer=1, vocab_size=8, n_positions=4)
    transformers.GPT2LMHeadModel(config).save_pretrained("text")
    assert "does not take images" in call("export", "text", "-o", "text.onnx").stderr


def test_an_output_that_appears_during_the_lesson_is_kept():
    with pytest.raises(GrowkitError, match="in the meantime"):
        lesson(
            photograph(Path("in"), KINDS, 2), progress=lambda *_: Path("0.safetensors").write_text("theirs")
        )
    assert Path("0.safetensors").read_text() == "theirs"
