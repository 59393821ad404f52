"""FreshStale: for each fruit or vegetable, tell fresh from stale."""

from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DataError
from growkit.recipes.scenarios.folders import data_root, listed
from growkit.recipes.scenarios.images import hold_out, read_images
from growkit.recipes.scenarios.tasks import ImageSet

_KINDS = ("apple", "orange", "banana", "tomato", "capsicum", "bitter_gourd")
_CLASSES = ["fresh", "stale"]


def read_freshstale(config: Config) -> tuple[list[ImageSet], list[str]]:
    root, side, sets = data_root(config), config.image_size or 64, []
    root = root / "FreshStale" if (root / "FreshStale").is_dir() else root
    for kind in listed(config, _KINDS):
        folders = [root / f"{state}_{kind}" for state in _CLASSES]
        if missing := [folder.name for folder in folders if not folder.is_dir()]:
            raise DataError(f"FreshStale is not whole in {root}: there is no folder {missing[0]}")
        fresh, stale = (hold_out(folder, label) for label, folder in enumerate(folders))
        sets.append(
            ImageSet(kind, read_images(fresh[0] + stale[0], side), read_images(fresh[1] + stale[1], side))
        )
    return sets, _CLASSES
