"""The command as a user types it, and folders of images."""

from click.testing import CliRunner
from growkit.cli.main import growkit
from PIL import Image


def call(*words):
    return CliRunner().invoke(growkit, [str(word) for word in words], catch_exceptions=False)


COLOURS = {"red": (220, 10, 10), "green": (10, 220, 10), "blue": (10, 10, 220), "grey": (128, 128, 128)}


def paint(folder, colour, count=5, suffix="png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.new("RGB", (9 + index, 12), COLOURS[colour]).save(folder / f"image {index}.{suffix}")
