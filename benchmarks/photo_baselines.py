"""The rivals of `growkit learn`'s default: its frozen methods, its parts one by one, and joint fine-tuning.

    python benchmarks/photo_baselines.py DATA WORK frozen --set cifar100 --model timm/resnet18.a1_in1k
    python benchmarks/photo_baselines.py DATA WORK joint

Frozen features don't depend on the lessons, so one pass over the images serves all of these methods. The
validation images are those that `learn` holds out.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from growkit.recipes.images.reading import read_images
from growkit.recipes.learning import heads, held_out
from growkit.recipes.learning.extraction import batch_size, fastest_machine
from growkit.recipes.learning.features import Features
from growkit.recipes.learning.photos import find_photos
from growkit.recipes.learning.start import backbone_of, new_classifier
from growkit.recipes.learning.taps import choose_taps
from growkit.recipes.opening import open_model
from photo_sets import SIZE, prepared, record
from torch import nn

from growkit.sparse.feature_statistics import Statistics

CPU = torch.device("cpu")


class Data:
    def __init__(self, root: Path, model: str) -> None:
        opened = open_model(model)
        self.backbone = backbone_of(opened.model)
        self.preprocessing = opened.start.preprocessing.model_copy(update={"size": SIZE})
        train, test = find_photos(root / "train"), find_photos(root / "test")
        self.name, self.classes, self.paths = (
            root.name,
            len(train.classes),
            [photo.source for photo in train.items + test.items],
        )
        self.labels = torch.tensor([train.classes.index(photo.label) for photo in train.items + test.items])
        self.keys = torch.tensor([photo.key for photo in train.items])
        held = held_out.choose(self.labels[: len(self.keys)], self.keys, self.classes)
        self.is_test = torch.arange(len(self.paths)) >= len(held)
        self.is_held = F.pad(held, (0, len(test.items)))

    def inputs(self, rows: torch.Tensor) -> torch.Tensor:
        return self.preprocessing.normalize(
            read_images([self.paths[r] for r in rows], self.preprocessing)[0] / 255
        )

    def accuracies(self, right: torch.Tensor) -> dict[str, object]:
        domains = self.labels[self.is_test] // 10
        by_domain = [round(right[domains == d].double().mean().item(), 4) for d in range(3)]
        return {"test": right.double().mean().item(), "by_domain": by_domain * (self.name == "domains")}


@torch.no_grad()
def frozen_parts(data: Data, cache: Path) -> list[dict[str, torch.Tensor]]:
    if not cache.exists():
        example = data.inputs(torch.arange(3))
        taps = choose_taps(data.backbone, lambda: data.backbone(example), 3, with_side=True)
        features = Features.drawn(data.backbone, taps, False, 0)
        machine = fastest_machine(features, example, CPU)
        with machine.autocast():
            batches = torch.arange(len(data.paths)).split(batch_size(SIZE))
            found = [features.by_tap(data.inputs(rows).to(memory_format=machine.layout)) for rows in batches]
        torch.save(
            [{k: torch.cat([b[i][k] for b in found]) for k in tap} for i, tap in enumerate(found[0])], cache
        )
    return torch.load(cache)


def frozen(data: Data, model: str, cache: Path) -> None:
    taps = frozen_parts(data, cache)

    def parts(*kinds: str) -> list[torch.Tensor]:
        return [part for tap in taps for kind, part in tap.items() if kind in kinds]

    pooled = parts("mean", "token")
    ranpac = new_classifier(data.backbone, "ranpac", data.preprocessing, data.inputs(torch.arange(3)), 0)[0]
    arms = {
        "nearest-mean": (heads.nearest_mean, pooled),
        "lda, last stage only": (heads.discriminant, list(taps[-1].values())),
        "lda": (heads.discriminant, pooled),
        "ranpac": (heads.ridge, [ranpac.features.joined(pooled)]),
        "lda + quadrants": (heads.discriminant, parts("mean", "token", "quadrants")),
        "lda + quadrants + side channels": (heads.discriminant, parts("mean", "token", "quadrants", "side")),
    }
    for name, (solve, chosen) in arms.items():
        features, labels, held, test = torch.cat(chosen, 1), data.labels, data.is_held, data.is_test
        statistics = Statistics.empty(features.shape[1], diagonal=solve is heads.nearest_mean).with_classes(
            data.classes
        )
        statistics.add(features[~held & ~test], labels[~held & ~test])
        validation = (solve(statistics)(features[held]).argmax(1) == labels[held]).double().mean().item()
        right = solve(statistics.add(features[held], labels[held]))(features[test]).argmax(1) == labels[test]
        record(set=data.name, model=model, method=name, validation=validation, **data.accuracies(right))


def joint(data: Data, model: str, cache: Path, epochs: int) -> None:
    """Every weight is trained on all classes at once, after a linear probe, with flips and shifts."""
    torch.manual_seed(0)
    rows, example = (~data.is_test).nonzero()[:, 0], data.inputs(torch.arange(3))
    taps = choose_taps(data.backbone, lambda: data.backbone(example), 3, with_side=False)
    features = Features.drawn(data.backbone, taps[-1:], False, 0)
    machine = fastest_machine(features, example, CPU)
    embeddings = torch.cat(list(frozen_parts(data, cache)[-1].values()), 1)[rows]
    head = nn.Linear(embeddings.shape[1], data.classes)
    optimizer = torch.optim.Adam(head.parameters(), 0.01, weight_decay=1e-4)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(head(embeddings), data.labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
    network = nn.Sequential(features, head).to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    batches = [batch for _ in range(epochs) for batch in rows[torch.randperm(len(rows))].split(50)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, len(batches), pct_start=0.15)
    for batch in batches:
        inputs = data.inputs(batch).roll(torch.randint(-10, 11, (2,)).tolist(), (2, 3))
        inputs = torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, inputs, inputs.flip(3))
        with machine.autocast():
            logits = network(inputs.to(memory_format=machine.layout))
        optimizer.zero_grad()
        F.cross_entropy(logits.float(), data.labels[batch], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    tested = data.is_test.nonzero()[:, 0].split(50)
    with torch.no_grad():
        labels = torch.cat([network.eval()(data.inputs(batch)).argmax(1) for batch in tested])
    accuracies = data.accuracies(labels == data.labels[data.is_test])
    record(
        set=data.name,
        model=model,
        method=f"joint, {epochs} epochs",
        **accuracies,
        cpu=round(time.process_time()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="has cifar100-subset.tar.xz, cifar10-subset.tar.xz and MNIST/raw"
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("what", choices=("frozen", "joint"))
    parser.add_argument("--set", choices=("cifar100", "domains"), default="cifar100")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    data = Data(prepared(options.set, options.data, options.work), options.model)
    cache = options.work / f"features-{options.set}-{Path(options.model).name}.pt"
    if options.what == "frozen":
        frozen(data, options.model, cache)
    else:
        joint(data, options.model, cache, options.epochs)


if __name__ == "__main__":
    main()
