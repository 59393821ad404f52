"""Keep an image from being learned twice, or from being both learned and held out.

A copy is told by its file's hash before the lesson, or by its pixels as it is read.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from growkit.recipes.checksums import image_keys
from growkit.recipes.errors import DataError
from growkit.recipes.images.items import Source
from growkit.recipes.images.reading import read_images
from growkit.recipes.learning import held_out
from growkit.recipes.learning.classifier import Classifier, Seen
from growkit.recipes.learning.extraction import Examples
from growkit.recipes.learning.lesson import Position
from growkit.recipes.learning.photos import Photo, Photos

from growkit.errors import some


class NewImages:
    """Reads those of a lesson's images that the classifier has not learned yet."""

    def __init__(self, photos: Photos, classifier: Classifier, position: Position) -> None:
        self.photos, self.classifier, self.position = photos, classifier, position
        self.known, seen = classifier.names_by_key(), classifier.seen
        self.repeated = [(photo, self.known[photo.key]) for photo in photos.items if photo.key in self.known]
        sampled = set(seen.keys[seen.is_sample].tolist())
        if found := [
            f"{photo.source} (as {name!r})" for photo, name in self.repeated if photo.key in sampled
        ]:
            raise DataError(
                f"{some(found, 2)} came in a lesson of growkit 0.2, which noted only some of its images, so "
                "others would count twice; give only the new images"
            )
        self.items = [photo for photo in photos.items if photo.key not in self.known]
        self.labels = classifier.labels_for([photo.label for photo in self.items])

    def examples(self) -> Examples:
        labels, keys = (
            torch.tensor(self.labels).long(),
            torch.tensor([photo.key for photo in self.items]).long(),
        )
        # The held-out images are read first, so that it is their copies that are left out.
        for rows in held_out.choose(labels, keys, len(self.classifier.classes)).nonzero()[:, 0].split(32):
            self._read(rows)
        return Examples(labels, keys, self._read)

    def _read(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        sources = [self.items[row].source for row in rows.tolist()]
        images, readable = read_images(sources, self.classifier.preprocessing, self.photos.skipped)
        rows, pairs = rows[readable], zip(rows[readable].tolist(), image_keys(images), strict=True)
        is_new = torch.tensor([self._is_first(row, key) for row, key in pairs], dtype=torch.bool)
        return images[is_new], rows[is_new]

    def _is_first(self, row: int, pixel_key: int) -> bool:
        if pixel_key not in self.known:
            first = self.items[self.position.first_rows.setdefault(str(pixel_key), row)]
            # One file in two classes is learned in both, and never held out.
            if first.key == self.items[row].key:
                return True
        self.position.copies[str(row)] = self.known.get(pixel_key) or first.label
        return False

    def finish(self) -> None:
        """Note the images in the classifier, and those that were left out in the lesson's notes."""
        firsts, copies = self.position.first_rows, self.position.copies
        keys = [
            (key, self.labels[row])
            for pixels, row in firsts.items()
            for key in (int(pixels), self.items[row].key)
        ]
        new = torch.tensor(sorted(keys)).long().view(-1, 2)
        added = Seen(new[:, 0], new[:, 1], torch.zeros(len(new), dtype=torch.bool))
        self.classifier.seen = Seen(*map(torch.cat, zip(self.classifier.seen, added, strict=True)))
        # A resumed lesson has not met the unreadable images before its stop.
        for row in set(range(len(self.items))) - set(firsts.values()) - set(map(int, copies)):
            read_images([self.items[row].source], self.classifier.preprocessing, self.photos.skipped)
        self._note([*self.repeated, *((self.items[int(row)], name) for row, name in copies.items())])

    def _note(self, repeated: Iterable[tuple[Photo, str]]) -> None:
        by_names: dict[tuple[str, ...], list[Source]] = defaultdict(list)
        for photo, name in repeated:
            by_names[() if name == photo.label else (photo.label, name)].append(photo.source)
        self.photos.note("These images were learned before, and count once", by_names.pop((), []))
        for (new, old), sources in by_names.items():
            self.photos.note(f"These images of {new!r} were learned before as {old!r}, and stay so", sources)
