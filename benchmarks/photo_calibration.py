"""Calibration, the interval, unknown images and edited classes, on frozen features of the CIFAR-100 subset.

    python benchmarks/photo_calibration.py DATA WORK calibration    # or unknown, or editing
    python benchmarks/photo_calibration.py DATA WORK calibration --validate

The features are `grow`'s without its trained channels, so that one pass over the images serves every seed.
`--validate` scores on each class's last 20 training images, which is how the designs were chosen.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from growkit.recipes.learning import calibration, heads, held_out, measures
from growkit.recipes.learning.classifier import Classifier, Description
from growkit.recipes.learning.editing import regroup
from growkit.recipes.learning.lesson import fit_head
from photo_baselines import Data, frozen_parts
from photo_sets import prepared, record
from torch import nn

from growkit.sparse.feature_statistics import Head, Statistics, ridge


class Lessons:
    def __init__(self, data: Data, cache: Path, validates: bool) -> None:
        self.features = torch.cat([part for tap in frozen_parts(data, cache) for part in tap.values()], 1)
        self.data, self.is_scored = data, data.is_test
        places = held_out.ranks(data.labels[~data.is_test], torch.arange(len(data.keys)))
        self.is_free = nn.functional.pad(places < (80 if validates else 100), (0, int(data.is_test.sum())))
        if validates:
            self.is_scored = ~self.is_free & ~data.is_test

    def draw(self, sizes: list[int], seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of so many images from random classes, and every row's label; those classes come first."""
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randperm(self.data.classes, generator=generator)[self.data.labels]
        pools = ((self.is_free & (labels == label)).nonzero()[:, 0] for label in range(len(sizes)))
        drawn = [
            rows[torch.randperm(len(rows), generator=generator)[:n]]
            for rows, n in zip(pools, sizes, strict=True)
        ]
        return torch.cat(drawn), labels

    def learn(
        self, rows: torch.Tensor, labels: torch.Tensor
    ) -> tuple[Classifier, tuple[held_out.HeldOut, torch.Tensor]]:
        x, y, keys, width = self.features[rows], labels[rows], self.data.keys[rows], self.features.shape[1]
        names = [str(label) for label in range(int(y.max()) + 1)]
        held = held_out.choose(y, keys, len(names))
        classifier = Classifier(
            Description.model_construct(method="lda", classes=names),
            nn.Identity(),
            Head(torch.zeros(width), torch.zeros(len(names), width), torch.zeros(len(names))),
            Statistics.empty(width).with_classes(len(names)).add(x[~held], y[~held]),
            held_out.HeldOut.empty(width).plus(x[held], y[held], keys[held]),
        )
        return classifier, fit_head(classifier)


def unequal_classes(lessons: Lessons, seed: int, with_rival: bool) -> dict[str, float]:
    rows, labels = lessons.draw([(100, 30, 8)[label % 3] for label in range(100)], seed)
    (classifier, scored), x, y = (
        lessons.learn(rows, labels),
        lessons.features[lessons.is_scored],
        labels[lessons.is_scored],
    )

    def scores(logits: torch.Tensor, prefix: str) -> dict[str, float]:
        right = logits.argmax(1) == y
        error = measures.calibration_error(measures.reliability(logits.softmax(1).amax(1), right))
        found = {"accuracy": measures.share(right), "rare": measures.share(right[y % 3 == 2]), "error": error}
        return {prefix + key: value for key, value in found.items()}

    found, (_, (low, high)) = (
        scores(classifier(x), ""),
        measures.balanced_accuracy(scored[0].labels, scored[1]),
    )
    if with_rival:
        statistics, held = classifier.statistics, classifier.held_out
        factor = calibration.inverse_temperature(heads.discriminant(statistics)(held.features), held.labels)
        found |= scores(
            heads.discriminant(statistics.add(held.features, held.labels))(x) * factor, "temperature_"
        )
    return {**found, "interval": high - low, "holds": float(low <= found["accuracy"] <= high)}


def unknown_images(lessons: Lessons, seed: int, sizes: list[int]) -> dict[str, float]:
    """Half the classes are strange. Each rival's threshold turns away as many known images as ours does."""
    rows, labels = lessons.draw(sizes, seed)
    classifier, x, is_known = (
        lessons.learn(rows, labels)[0],
        lessons.features[lessons.is_scored],
        labels[lessons.is_scored] < 50,
    )
    familiarity, statistics, logits = classifier.fitted_familiarity(), classifier.statistics, classifier(x)
    is_away = familiarity(x) < familiarity.threshold(0.1)
    rate, count, width = measures.share(is_away[is_known]), int(statistics.counts.sum()), x.shape[1]
    shrinkage = width / (width + count)
    solve = ridge(
        statistics.scatter * (1 - shrinkage) / (count - 50), shrinkage * heads.variances_of(statistics)
    )
    offsets, means = x - classifier.centre, statistics.means - classifier.centre
    distances = (
        (offsets * solve(offsets)).sum(1, keepdim=True)
        + (means * solve(means)).sum(1)
        - 2 * offsets @ solve(means).T
    )
    plain = Head(classifier.centre, classifier.weight, classifier.bias)(x)
    rivals = {
        "softmax": logits.softmax(1).amax(1),
        "energy": plain.logsumexp(1),
        "mahalanobis": -distances.amin(1),
    }
    caught = {name: measures.share(s[~is_known] < s[is_known].quantile(rate)) for name, s in rivals.items()}
    return {"known": rate, "strange": measures.share(is_away[~is_known]), **caught}


def edited_classes(lessons: Lessons, seed: int) -> dict[str, float]:
    """Of 50 classes, ten are merged in pairs, or ten are removed; against a model that was taught so."""
    rows, labels = lessons.draw([100] * 50, seed)
    found = {}
    for name, targets in {"merged": [*range(45), *range(5)], "removed": [*range(40), *[-1] * 10]}.items():
        regroup(edited := lessons.learn(rows, labels)[0], [str(t) if t >= 0 else None for t in targets])
        fit_head(edited)
        new = torch.tensor(targets + [-1] * 50)[labels]
        taught, is_scored = lessons.learn(rows[new[rows] >= 0], new)[0], lessons.is_scored & (new >= 0)
        ours, theirs = (model(lessons.features[is_scored]).argmax(1) for model in (edited, taught))
        gain = measures.share(ours == new[is_scored]) - measures.share(theirs == new[is_scored])
        found |= {f"{name}_same_label": measures.share(ours == theirs), f"{name}_accuracy_gain": gain}
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has cifar100-subset.tar.xz")
    parser.add_argument("work", type=Path)
    parser.add_argument("what", choices=("calibration", "unknown", "editing"))
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    data = Data(prepared("cifar100", options.data, options.work), options.model)
    lessons = Lessons(
        data, options.work / f"features-cifar100-{Path(options.model).name}.pt", options.validate
    )
    checks = {
        "calibration": lambda seed: unequal_classes(lessons, seed, options.validate),
        "unknown, equal classes": lambda seed: unknown_images(lessons, seed, [100] * 50),
        "unknown, unequal classes": lambda seed: unknown_images(lessons, seed, ([100, 30, 8] * 17)[:50]),
        "editing": lambda seed: edited_classes(lessons, seed),
    }
    for name, check in checks.items():
        if name.startswith(options.what):
            runs = [check(seed) for seed in range(options.seeds)]
            spans = {
                key: [round(f(run[key] for run in runs), 4) for f in (fmean, min, max)] for key in runs[0]
            }
            record(
                check=name,
                model=options.model,
                seeds=options.seeds,
                validate=options.validate,
                mean_min_max=spans,
            )


if __name__ == "__main__":
    main()
