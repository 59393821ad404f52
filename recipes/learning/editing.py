"""Rename, merge and remove a classifier's classes, from its statistics and without any image."""

import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.learning.classifier import Classifier, Seen
from growkit.recipes.learning.lesson import fit_head
from growkit.recipes.learning.scorer import open_scorer
from growkit.recipes.learning.storage import copy_of
from growkit.recipes.opening import Architecture, open_model
from growkit.recipes.outputs import as_private_as_model, check_output
from torch import nn

from growkit.options import unknown
from growkit.sources.saving import write
from growkit.store.files import PathLike


def class_sizes(model: PathLike | nn.Module, architecture: Architecture = None) -> dict[str, int | None]:
    """Each class with its number of images, or None where the file does not keep that."""
    scorer = open_scorer(model, architecture)
    if isinstance(scorer.model, Classifier) and not scorer.model.description.final:
        return dict(zip(scorer.classes, scorer.model.images_by_class().tolist(), strict=True))
    return dict.fromkeys(scorer.classes)


def edit_classes(
    model: PathLike | nn.Module,
    out: PathLike,
    *,
    rename: Mapping[str, str] | None = None,
    remove: Iterable[str] = (),
    architecture: Architecture = None,
    force: bool = False,
) -> dict[str, int]:
    """Write a classifier with other classes to `out`. Returns each class's number of images.

    Args:
        rename: New names by old ones. Classes that end with one name are merged.
        remove: Old names. What these images added to the classes' shared covariance stays in the file.
    """
    check_output(Path(out), ".safetensors", model, force)
    classifier = open_model(model, architecture).model
    if not isinstance(classifier, Classifier):
        raise ConfigError("only the classes of a file that `growkit learn` wrote can be edited")
    classifier = copy_of(classifier) if classifier is model else classifier
    classifier.check_not_final()
    renamed = {_normal(old): _normal(new) for old, new in (rename or {}).items()}
    removed = set(map(_normal, [remove] if isinstance(remove, str) else remove))
    for name in (*renamed, *removed):
        if name not in classifier.classes:
            raise ConfigError(unknown("class", name, classifier.classes))
        if name in removed and name in renamed:
            raise ConfigError(f"{name!r} can't be both renamed and removed")
    if not all(name.strip() for name in renamed.values()):
        raise ConfigError("a class needs a name; an empty label stands for an unknown image")
    names = [None if name in removed else renamed.get(name, name) for name in classifier.classes]
    if not any(name and count for name, count in zip(names, classifier.images_by_class(), strict=True)):
        raise ConfigError("at least one class has to stay")
    if len(set(names) - {None}) == len(names):
        classifier.classes[:] = filter(None, names)
    else:
        regroup(classifier, names)
        fit_head(classifier)
    with as_private_as_model(model):
        write(classifier, Path(out), overwrite=force)
    return dict(zip(classifier.classes, classifier.images_by_class().tolist(), strict=True))


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def regroup(classifier: Classifier, names: list[str | None]) -> None:
    """Give each class its entry of `names`, or drop it for None. The head has to be fitted afterwards."""
    labels = {name: label for label, name in enumerate(dict.fromkeys(filter(None, names)))}
    targets = torch.tensor([labels[name] if name else -1 for name in names])
    classifier.statistics = classifier.statistics.regrouped(targets)
    held = classifier.held_out._replace(labels=targets[classifier.held_out.labels])
    seen = classifier.seen._replace(labels=targets[classifier.seen.labels])
    classifier.held_out, classifier.seen = (
        held.rows(held.labels >= 0),
        Seen(*(t[seen.labels >= 0] for t in seen)),
    )
    classifier.classes[:] = labels
