"""Teach a pretrained model one folder of class folders after another, then label new photos.

python examples/keep_learning.py week1 week2 --photos new-photos
"""

import argparse
from pathlib import Path

from growkit import recipes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", type=Path, nargs="+")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--image-size", type=int, default=128)
    options = parser.parse_args(arguments)

    model = options.model
    for folder in options.lessons:
        report = recipes.learn(folder, model, f"{folder.name}.safetensors", image_size=options.image_size)
        print(f"{folder.name}: accuracy {report.accuracy}; on the earlier lessons {report.earlier_accuracy}")
        model = report.path
    for path, label, score in recipes.predict(model, options.photos):
        print(f"{path}: {label} ({score:.2f})")


if __name__ == "__main__":
    main()
