"""Inputs that verification chooses for itself, since an example can hide a fault."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from growkit.trace.paths import Path
from growkit.trace.variations import resized


def refreshed(path: Path) -> Path:
    """Return the path with new noise and token ids. The last token stays, which some models look for."""
    places, generator = iter(range(len(path.tensors()))), torch.Generator().manual_seed(0)

    def with_other_ids(ids: torch.Tensor) -> torch.Tensor:
        if (count := path.vocabularies.get(next(places))) is None or not ids.ndim:
            return ids
        other = torch.randint(count, ids.shape, generator=generator).to(ids)
        if ids.ndim > 1 and ids.shape[-1] > 2:
            other[..., -1] = ids[..., 0]
        return other

    return replace(path, example=path.example.fresh().map(with_other_ids))


def _lengths(first: torch.Tensor) -> Iterator[tuple[dict[int, int], list[int]]]:
    """Yield other sizes for the axes that are usually positions, with those axes."""
    if not first.is_floating_point() or first.ndim == 3:
        for axis in [1, 2][: first.ndim - 1]:
            old = first.shape[axis]
            yield from (
                ({old: new}, [axis]) for new in ([old + 3, old - 1] if old < 32 else [old * 3 // 4]) if new
            )
    elif first.ndim > 3:
        yield {old: old * 3 // 32 * 8 if old > 64 else old + 8 for old in first.shape[-2:]}, [-2, -1]


def fresh_paths(path: Path) -> Iterator[Path]:
    """Yield the path on other inputs, from the most unlike the example to the least."""
    first = next((tensor for tensor in path.tensors() if tensor.ndim), None)
    if first is not None:
        batch = {len(first): 3 if len(first) == 2 else 2}

        def reshaped(sizes: dict[int, int], axes: list[int], batch: dict[int, int]) -> Path:
            def change(tensor: torch.Tensor) -> torch.Tensor:
                is_like = tensor.shape == first.shape
                # A square mask has no batch axis.
                is_batch = is_like or (tensor.ndim and tensor.shape != (len(tensor),) * 2)
                tensor = resized(tensor, sizes, axes if is_like else range(int(bool(is_batch)), tensor.ndim))
                return resized(tensor, batch, [0] if is_batch else [])

            return refreshed(path.map(change))

        lengths = list(_lengths(first))
        yield from (reshaped(sizes, axes, batch) for sizes, axes in lengths)
        yield from (reshaped(sizes, axes, {}) for sizes, axes in lengths)
        yield reshaped({}, [], batch)
    yield refreshed(path)
    yield replace(path, example=path.example.fresh())
