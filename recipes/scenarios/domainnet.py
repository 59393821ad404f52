"""DomainNet: the same classes as photos, clip art, doodles and sketches."""

import re
from pathlib import Path

from growkit.recipes.config.files import read_text
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import file_key
from growkit.recipes.scenarios.folders import data_root, image_set, listed
from growkit.recipes.scenarios.tasks import ImageSet

_DOMAINS = ("real", "clipart", "quickdraw", "sketch")
_LINE = re.compile(r"(\S.*?)\s+([0-9]{1,9})")


def read_list(path: Path) -> list[tuple[Path, int]]:
    """Read lines of "path label". A path may have spaces in it."""
    found = []
    for number, line in enumerate(read_text(path, DataError).split("\n"), 1):
        if match := _LINE.fullmatch(line.strip()):
            found.append((path.parent / match[1].replace("\\", "/"), int(match[2])))
        elif line.strip():
            raise DataError(f'line {number} of {path} is not "path label": {line.strip()[:80]!r}')
    return found


def read_domainnet(config: Config) -> tuple[list[ImageSet], list[str]]:
    """Read the domains, with the classes that have the lowest labels."""
    root, domains = data_root(config, "DomainNet"), listed(config, _DOMAINS)
    lists = {(d, part): read_list(root / f"{d}_{part}.txt") for d in domains for part in ("train", "test")}
    names = {label: file.parent.name for files in lists.values() for file, label in files}
    outputs = {label: index for index, label in enumerate(sorted(names)[: config.classes])}
    splits = {}
    for (domain, part), files in lists.items():
        if not (
            chosen := [(file_key(file), file, outputs[label]) for file, label in files if label in outputs]
        ):
            raise DataError(f"{domain}_{part}.txt in {root} lists no image of the chosen classes")
        splits[domain, part] = chosen
    sets = [image_set(domain, splits[domain, "train"], splits[domain, "test"]) for domain in domains]
    return sets, [names[label] for label in outputs]
