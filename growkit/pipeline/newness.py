"""Tell which of a model's weights are new, though it has been wrapped, adapted or given another head."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from growkit.errors import Attempt, RequestError
from growkit.integrations.notes import is_pretrained, pretrained_children
from growkit.integrations.transformers import folder_of, offline, quietly, transformers_class
from growkit.pipeline.history import History, history_of
from growkit.pipeline.new_entries import mask_of, read_sidecar
from growkit.pipeline.record import Record, Shapes, read_record, shapes_of, write_record
from growkit.trace.attributes import join

# True or False stands for a whole tensor, and takes no memory.
Mask = torch.Tensor | bool


def simplest(mask: Mask) -> Mask:
    return mask if isinstance(mask, bool) or (mask.any() and not mask.all()) else bool(mask.any())


def record_of(model: nn.Module) -> Record | None:
    """The record that this very module has: from its history, its config, or a folder of release 0.2.0."""
    history = history_of(model) or History()
    if slabs := history.new_slabs(model):
        return Record(slabs, history.shapes or shapes_of(model))
    if (
        (record := read_record(model)) is None
        and (folder := folder_of(model))
        and (slabs := read_sidecar(folder))
    ):
        write_record(model, record := Record(slabs, _shapes_as_saved(model)))
    return record


def _shapes_as_saved(model: nn.Module) -> Shapes:
    """Those of the class that wrote the model's folder, which may have had another head."""
    with (
        quietly(),
        offline(),
        torch.device("meta"),
        torch.random.fork_rng([]),
        Attempt("building the saved class"),
    ):
        config = type(model.config).from_dict(model.config.to_dict())  # type: ignore[union-attr, operator]
        return shapes_of(transformers_class(config.architectures[0])(config))
    return shapes_of(model)


@dataclass
class Newness:
    """What is new in a model, by parameter name."""

    masks: dict[str, Mask] = field(default_factory=dict)
    # The parameters that the model got after its growth.
    later: set[str] = field(default_factory=set)
    # The paths of the modules that grew or came pretrained, and not from the user's code around them.
    known: list[str] = field(default_factory=list)

    def is_known(self, name: str) -> bool:
        return any(not path or f"{name}.".startswith(f"{path}.") for path in self.known)


def find_new(model: nn.Module) -> Newness:
    """Lay the records in a model over its parameters as they are now."""
    found, by_parameter = Newness(), dict[nn.Parameter, Mask | None]()
    for path, record in dict(_records(model, "", model)).items():
        by_parameter |= _lay_over(model.get_submodule(path), record)
        found.known.append(path)
    if not any(mask is not None and mask is not False for mask in by_parameter.values()):
        raise RequestError(
            "this model has not been grown, or has none of what its growth added, or was loaded with no "
            "record of it; pass what grow, growkit.load or from_pretrained returned"
        )
    for path, module in model.named_modules():
        # A part that grew before the model around it was last given a record of its own.
        is_old = is_pretrained(module) or history_of(module) is not None
        found.known += [path] * is_old + [join(path, name) for name in pretrained_children(module)]
    for name, parameter in model.named_parameters():
        mask = by_parameter.get(parameter, False if found.is_known(name) else None)
        found.masks[name] = True if mask is None else mask
        found.later |= {name} if mask is None else set()
    return found


def _records(module: nn.Module, path: str, root: nn.Module) -> Iterator[tuple[str, Record]]:
    """The outermost records, each with the path of the module that it describes."""
    record = record_of(module)
    if record is None or (record.shapes != shapes_of(module) and _has_grown_part(module)):
        for name, child in module.named_children():
            yield from _records(child, join(path, name), root)
    elif record.path and f".{path}".endswith(f".{record.path}"):
        yield path.removesuffix(record.path).rstrip("."), record
    else:
        yield path, record.below(record.path)


def _has_grown_part(model: nn.Module) -> bool:
    """Whether a submodule has grown by itself, and is as that growth left it."""
    histories = ((module, history_of(module)) for module in model.modules() if module is not model)
    return any(history and history.shapes == shapes_of(module) for module, history in histories)


def _lay_over(model: nn.Module, record: Record) -> dict[nn.Parameter, Mask | None]:
    """The new entries of each parameter. None for one that came after the growth."""
    parameters, shapes = dict(model.named_parameters()), shapes_of(model)
    pairs = _pair_names(record.shapes, shapes)
    tables = {name for name, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    # `resize_token_embeddings` keeps the rows of the table, and of the head over it.
    vocabularies = {
        (*record.shapes[old][:1], *shapes[n][:1])
        for n, old in pairs.items()
        if n.rpartition(".")[0] in tables
    }
    masks: dict[str, Mask | None] = dict.fromkeys(parameters)
    for name, old in pairs.items():
        before, now, device = record.shapes[old], shapes[name], parameters[name].device
        if not (parameters[name].is_floating_point() or parameters[name].is_complex()):
            masks[name] = False
        elif before == now and not record.new.get(old):
            masks[name] = old in record.new
        elif before[1:] == now[1:] and (before == now or (*before[:1], *now[:1]) in vocabularies):
            mask = torch.ones(now, dtype=torch.bool, device=device)
            mask[: before[0]] = mask_of(old, mask.new_empty(before), record.new)[: now[0]]
            masks[name] = simplest(mask)
    sizes = [sum(map(math.prod, each.values())) for each in (record.shapes, shapes)]
    if 2 * sum(math.prod(record.shapes[old]) for name, old in pairs.items() if masks[name] is not None) < min(
        sizes
    ):
        raise RequestError(
            "most of this model's weights have other names or shapes than its growth left, so growkit can't "
            "tell the old ones; call this before the model is flattened or rebuilt"
        )
    old_layers = _wrapped_old_layers({n: old for n, old in pairs.items() if masks[n] is not None}, record)
    return {
        parameters[name]: False if mask is None and name.startswith(old_layers) else mask
        for name, mask in masks.items()
    }


def _wrapped_old_layers(pairs: dict[str, str], record: Record) -> tuple[str, ...]:
    """The prefixes of wholly old layers that now lie in a wrapper, whose other weights are their adapters."""
    is_old: dict[str, bool] = defaultdict(lambda: True)
    for name, old in pairs.items():
        parts, tail = name.split("."), old.split(".")[-2:]
        if len(tail) == 2 and parts[-2:] != tail and tail[0] in parts:
            is_old[".".join(parts[: len(parts) - parts[::-1].index(tail[0])]) + "."] &= old not in record.new
    return tuple(prefix for prefix, old in is_old.items() if old)


def _pair_names(recorded: Shapes, current: Shapes) -> dict[str, str]:
    """For each of today's names, the recorded one, if it has one.

    A wrapper adds parts to a name, as in "q.base_layer.weight". Another head may drop or rename the first.
    """
    pairs = {name: name for name in current if name in recorded}
    base = Counter(name.partition(".")[0] for name in recorded).most_common(1)
    unknown = defaultdict(list)
    for name in current.keys() - pairs.keys():
        unknown[_numbers(name)].append(name)
    for old in (old for old in recorded if old not in current):
        parts = old.split(".")
        forms = [parts, parts[1:]] if parts[0] == base[0][0] and len(parts) > 2 else [parts]
        # A wrapper seldom adds a number, so those with the same numbers are tried first.
        others = (name for names in unknown.values() for name in names if current[name] == recorded[old])
        for names in (unknown.get(_numbers(old), []), others):
            alike = [n for n in names if n not in pairs and any(_are_alike(n, form) for form in forms)]
            with suppress(ValueError):
                pairs[
                    min(
                        alike,
                        key=lambda n: (current[n] != recorded[old], abs(n.count(".") + 1 - len(parts)), n),
                    )
                ] = old
                break
    return pairs


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(filter(str.isdigit, name.split(".")))


def _are_alike(name: str, parts: list[str]) -> bool:
    """Whether one name is the other with parts left out. Pruning and spectral norm append "_orig"."""
    shorter, longer = sorted((name.removesuffix("_orig").split("."), parts), key=len)
    rest = iter(longer)
    return all(part in rest for part in shorter)
