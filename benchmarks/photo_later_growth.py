"""How much could a later lesson gain by training channels of its own? An upper bound, on three domains.

    python benchmarks/photo_later_growth.py DATA WORK

`grow` learns CIFAR-10, then MNIST, then Fashion-MNIST. Beside it, each later domain gets a model to itself,
and is told which test images are its own: with new channels trained for it, or with all weights fine-tuned.
"""

import argparse
from pathlib import Path

import timm
import torch
from photo_sets import SIZE, prepared, record
from torchvision import transforms
from torchvision.datasets import ImageFolder

from growkit import recipes

MODEL, DOMAINS, EPOCHS = "resnet18.a1_in1k", ("3 cifar", "2 mnist", "1 fashion"), 3


def only(root: Path, split: str, domain: str) -> Path:
    """A folder that links to one domain's classes."""
    if not (folder := root.with_name(f"{domain} {split}")).exists():
        folder.mkdir()
        for source in (root / split).glob(f"{domain} *"):
            (folder / source.name).symlink_to(source.absolute())
    return folder


def fine_tuned(folder: Path) -> torch.nn.Module:
    torch.manual_seed(0)
    model = timm.create_model(MODEL, pretrained=True, num_classes=10).to(memory_format=torch.channels_last)
    scaling = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    steps = [transforms.Resize(SIZE), transforms.RandomCrop(SIZE, 8), transforms.ToTensor(), scaling]
    loader = torch.utils.data.DataLoader(ImageFolder(folder, transforms.Compose(steps)), 32, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=EPOCHS * len(loader))
    for x, y in (batch for _ in range(EPOCHS) for batch in loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    root, name = prepared("domains", options.data, options.work), f"timm/{MODEL}"

    def learned(domain: str, model: object, label: str) -> Path:
        out = options.work / f"{label} {domain}.safetensors"
        if not out.exists():
            model = model(only(root, "train", domain)) if model is fine_tuned else model
            recipes.learn(only(root, "train", domain), model, out, image_size=SIZE)
        return out

    def note(method: str, domain: str, file: Path) -> None:
        accuracy = recipes.evaluate(file, only(root, "test", domain))["accuracy"]
        record(set=domain[2:], model=name, method=method, test=accuracy)

    model = name
    for domain in DOMAINS:
        model = learned(domain, model, "in turn")
    for domain in DOMAINS:
        note("grow, after all three domains", domain, model)
    for domain in DOMAINS[1:]:
        note("grow, on this domain alone", domain, learned(domain, name, "alone"))
    note("grow, after fine-tuning on this domain", DOMAINS[2], learned(DOMAINS[2], fine_tuned, "tuned"))


if __name__ == "__main__":
    main()
