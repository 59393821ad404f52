"""Keep a run from being scored on images that it trains on, or twice on one image."""

from collections.abc import Callable

import numpy as np
import torch
from growkit.recipes.checksums import image_keys
from growkit.recipes.errors import DataError
from growkit.recipes.scenarios.tasks import Task


def without_copies(
    tasks: list[Task], keys_of: Callable[[torch.Tensor], list[int]] = image_keys
) -> tuple[list[Task], dict[str, int | bool]]:
    """Drop each training image that has the pixels of any task's test image, and repeats in a test set.

    Where a class has no other training image, the test image goes instead. A task whose every class is one
    picture has nothing else to be scored on, and is marked. Also returns the entries for result.json.
    """
    # Permuted tasks share their images.
    trains = {id(task.unpermuted_train): task.unpermuted_train for task in tasks}
    tests = {id(task.unpermuted_test): task.unpermuted_test for task in tasks}
    keys = {name: torch.tensor(keys_of(split.images)) for name, split in (trains | tests).items()}
    tested = torch.cat([keys[name] for name in tests])
    kept = {}
    for name, split in trains.items():
        is_free = ~torch.isin(keys[name], tested)
        kept[name] = is_free | ~torch.isin(split.labels, split.labels[is_free])
    trained = torch.cat([keys[name][kept[name]] for name in trains])
    for name in tests:
        kept[name] = torch.zeros_like(keys[name], dtype=torch.bool)
        kept[name][np.unique(keys[name].numpy(), return_index=True)[1]] = True
        kept[name] &= ~torch.isin(keys[name], trained)
    unscored = [task for task in tasks if not kept[id(task.unpermuted_test)].any()]
    for task in unscored:
        if len(keys[id(task.unpermuted_train)].unique()) > len(task.classes):
            raise DataError(f"every test image of task {task.name!r} is a training image too; give it others")
        kept[id(task.unpermuted_test)][:] = True
    left = {
        name: s if kept[name].all() else s[kept[name].nonzero()[:, 0]] for name, s in (trains | tests).items()
    }
    tasks = [
        Task(t.name, left[id(t.unpermuted_train)], left[id(t.unpermuted_test)], t.permutation) for t in tasks
    ]
    dropped = sum(int((~mask).sum()) for mask in kept.values())
    return tasks, {"copies_dropped": dropped, "tested_on_training_images": bool(unscored)}
