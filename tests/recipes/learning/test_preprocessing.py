"""A model's own preprocessing, and the image reader, against the libraries themselves."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
import torchvision
from growkit.recipes.images.depth import levels_in
from growkit.recipes.images.preprocessing import Preprocessing, preprocessing_of
from growkit.recipes.images.reading import read_image
from growkit.recipes.opening import open_model
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from growkit import GrowkitError


@pytest.fixture
def photo(tmp_path):
    """Smooth, so that half a pixel's shift changes little, and different in every direction and channel."""
    coarse = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((900, 700), Image.Resampling.BICUBIC).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def assert_same_input(photo, preprocessing, theirs):
    pixels = torch.from_numpy(read_image(photo, preprocessing)).permute(2, 0, 1)[None] / 255
    ours = preprocessing.normalize(pixels)[0]
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().mean() < 0.03 * theirs.std()


@pytest.mark.parametrize("name", ["resnet10t.c3_in1k", "test_vit.r160_in1k", "mobilevit_xxs.cvnets_in1k"])
def test_timm(photo, name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_same_input(photo, preprocessing_of(model), transform(Image.open(photo)))


def test_a_timm_folder_overrides_its_architecture(tmp_path):
    model = pytest.importorskip("timm").create_model("test_resnet")
    stated = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.1, 0.2, 0.3]}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert open_model(tmp_path).start.preprocessing.mean == (0.1, 0.2, 0.3)


def test_torchvision(photo):
    transform = torchvision.models.MobileNet_V3_Small_Weights.DEFAULT.transforms()
    model = torchvision.models.mobilenet_v3_small()
    assert_same_input(photo, preprocessing_of(model), transform(Image.open(photo)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {}),
        ("CLIP", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {}),
        ("DeiT", {}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("MobileNetV2", {}),
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("Bit", {"size": {"shortest_edge": 256}}),
    ],
)
def test_transformers(photo, tmp_path, kind, options):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    model = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[4], depths=[1]))
    theirs = processor(images=Image.open(photo), return_tensors="pt")["pixel_values"][0]
    assert_same_input(photo, preprocessing_of(model, tmp_path), theirs)


def test_ones_own_model_states_it_as_timm_does():
    model = nn.Conv2d(1, 4, 3)
    assert preprocessing_of(model) is None
    model.pretrained_cfg = {"input_size": (1, 28, 28), "mean": [0.5], "std": [0.25]}
    assert torch.allclose(preprocessing_of(model).normalize(torch.ones(1, 3, 1, 1)), torch.tensor(2.0))
    model.pretrained_cfg = {"std": [0, 0, 0]}
    with pytest.raises(GrowkitError, match="preprocessing"):
        preprocessing_of(model)


def test_an_image_of_the_right_size_is_taken_as_it_is(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png", Preprocessing(size=16)), pixels)


@pytest.mark.parametrize("levels", ["type", "image"])
def test_every_way_of_saving_gives_the_same_pixels(tmp_path, levels):
    grey = np.full((16, 24), 255, np.uint8)
    grey[:8, :8], grey[8:, 16:] = 40, 130
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.JPG", exif=exif, quality=100)
    image.convert("CMYK").save(tmp_path / "print.jpeg", quality=100)
    image.save(tmp_path / "bad exif.webp", exif=b"Exif\0\0II*\0\xff\xff", lossless=True)
    Image.fromarray(np.rot90(grey).astype(np.uint16) * 257).save(tmp_path / "deep turned.png", exif=exif)
    Image.fromarray(np.rot90(grey).astype(np.uint16) * 257).save(tmp_path / "deep turned.tif", exif=exif)
    image.convert("P").save(tmp_path / "palette.gif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(tmp_path / "float.tif")
    hidden = np.stack([np.where(grey == 255, 0, grey), np.where(grey == 255, 0, 255)], -1)
    Image.fromarray(hidden.astype(np.uint8)).save(tmp_path / "alpha.png")
    for path in tmp_path.iterdir():
        pixels = read_image(path, Preprocessing(size=16, levels=levels))
        assert np.abs(pixels - grey[:, 4:20, None].astype(int)).max() <= 2, path.name


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.uint16, 0, 4095),
        (np.uint16, 30000, 30500),
        (np.int32, -1000, 3000),
        (np.float32, 0, 1e-6),
        (np.float32, -40, 900),
    ],
)
def test_deep_images_keep_their_contrast_and_their_order_of_brightness(tmp_path, dtype, low, high):
    paths = [tmp_path / "dim.tif", tmp_path / "bright.tif"]
    for path, share in zip(paths, (0.5, 1), strict=True):
        Image.fromarray((low + RAMP * share * (high - low)).astype(dtype)).save(path)
    for path, top in zip(paths, (127.5, 255), strict=True):
        found = read_image(path, Preprocessing(size=16, levels=levels_in(paths)))
        assert np.abs(found[..., 0] - RAMP * top).max() < 1.5
    for unfitting in ("image", (1e6, 2e6)):
        found = read_image(paths[1], Preprocessing(size=16, levels=unfitting))
        assert np.abs(found[..., 0] - RAMP * 255).max() < 1.5


def test_16_bit_colour_keeps_its_low_bytes(tmp_path):
    values = np.stack([RAMP, RAMP.T, 1 - RAMP], -1) * 255
    rows = b"".join(b"\0" + row.round().astype(">u2").tobytes() for row in values)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert np.abs(read_image(tmp_path / "a.png", Preprocessing(size=16, levels="image")) - values).max() < 1


def test_a_timm_model_built_for_grey_images_of_another_size():
    model = pytest.importorskip("timm").create_model("test_vit", img_size=48, in_chans=1)
    preprocessing = preprocessing_of(model)
    assert model(preprocessing.normalize(torch.rand(1, 3, *[preprocessing.size] * 2))).isfinite().all()
