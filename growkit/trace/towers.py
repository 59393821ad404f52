"""Find the towers for images and sound that no example runs, and make examples that do."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.errors import Attempt, RequestError
from growkit.integrations import transformers_media as media
from growkit.integrations.transformers import has_config
from growkit.trace.attributes import join
from growkit.trace.containers import output_tensors
from growkit.trace.example import Example
from growkit.trace.modes import SideEffectGuard
from growkit.trace.restore import restoring

# How many numbers of placeholder tokens are tried for one form of an input.
_MOST_COUNTS = 4
_ENCODERS = ("encoder", "model.encoder")


class Towers(NamedTuple):
    """The submodules with which the module at `path` reads one kind of input."""

    path: str
    module: nn.Module
    medium: media.Medium
    names: list[str]
    # The arguments of the module's `forward`, in their order.
    arguments: list[str]

    def are_fed_by(self, example: Example) -> bool:
        """Whether the example passes the module this kind of input."""
        given = dict(zip(self.arguments, example.args, strict=False)) | example.kwargs
        own = [value for name, value in given.items() if _has_word(name, self.medium.argument_words)]
        is_called = example.method == (self.path or "forward")
        return is_called and any(tensor.is_floating_point() for tensor in output_tensors(own))

    def are_idle(self, used: Sequence[str]) -> bool:
        """Whether none of their parameters is among those named."""
        prefixes = tuple(f"{name}." for name in self.names)
        return not any(name.startswith(prefixes) for name in used)

    def refusal(self) -> RequestError:
        method = f", method={self.path!r}" if self.path else ""
        return RequestError(
            f"{self.path or 'the model'} also takes {self.medium.name}, which no example has and growkit "
            f"can't make for it, so the growth can't be checked; in Python, give one: "
            f"[growkit.Example(what_you_gave), growkit.Example(inputs{method})]"
        )


def _has_word(name: str, words: Sequence[str]) -> bool:
    return any(f"_{word}_" in f"_{name.lower()}_" for word in words)


def find_towers(modules: Sequence[tuple[str, nn.Module]]) -> Iterator[Towers]:
    """Yield, for each kind of input, the outermost modules whose `forward` takes it and that have a tower."""
    kinds = {kind for kind, module in {type(m): m for _, m in modules}.items() if has_config(module)}
    candidates = [(path, m, _arguments(m)) for path, m in modules if not path or type(m) in kinds]
    for medium in (media.IMAGE, media.VIDEO, media.SOUND):
        inside: tuple[str, ...] = ()
        for path, module, arguments in candidates:
            if not path.startswith(inside) and any(
                _has_word(name, medium.argument_words) for name in arguments
            ):
                is_known = has_config(module)
                # In transformers, a tower with no such word in its name is called the encoder.
                encoders = (name for name in _named(module, ["encoder"]) if is_known and name in _ENCODERS)
                if names := _named(module, medium.tower_words) or list(encoders):
                    yield Towers(path, module, medium, [join(path, name) for name in names], arguments)
                    inside += (f"{path}." if path else "",) * is_known


def _arguments(module: nn.Module) -> list[str]:
    with Attempt("reading the arguments of forward"):
        return list(inspect.signature(module.forward).parameters)
    return []


def _named(module: nn.Module, words: Sequence[str]) -> list[str]:
    """The submodules with weights that have one of the words in their own name."""
    found = ((name, child) for name, child in module.named_modules() if _has_word(name.split(".")[-1], words))
    return [name for name, child in found if any(parameter.ndim > 1 for parameter in child.parameters())]


class _RowCounter(TorchFunctionMode):
    """Notes how many rows the tensors of one width have."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.counts = width, list[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in args:
            if type(tensor) is torch.Tensor and tensor.ndim > 1 and tensor.shape[-1] == self.width:
                self.counts.append(tensor.numel() // self.width)
        return func(*args, **(kwargs or {}))


def examples_with(model: Any, medium: media.Medium, method: str = "forward") -> Iterator[Example]:
    """Yield examples with text and this kind of input on which a transformers model runs.

    The text needs a placeholder token for each row of the tower's features. A run with one placeholder
    fails just after those are made, so their number is among the last numbers of rows that it saw.
    """
    weight, width = next(model.parameters()), 1
    with Attempt("reading the width of the text model"):
        width = media.text_width(model)

    def example(form: media.Inputs, count: int) -> Example:
        inputs = media.with_text(model, medium, form, count)
        return Example(inputs).to(weight.dtype).map(lambda tensor: tensor.to(weight.device))

    with Attempt(f"making {medium.name}"):
        for form in media.forms_of(model, medium):
            counter = _RowCounter(width)
            for count in _counts(counter):
                if _runs(model, made := example(form, count), counter if count == 1 else None):
                    yield Example(made.kwargs, method=method)
                    break


def _counts(counter: _RowCounter) -> Iterator[int]:
    yield 1
    yield from [count for count in dict.fromkeys(reversed(counter.counts)) if count > 1][:_MOST_COUNTS]


def _runs(model: nn.Module, example: Example, mode: Any) -> bool:
    with restoring(model), Attempt("a made-up input") as attempt, SideEffectGuard(), mode or nullcontext():
        example.cloned().call(model)
    return not attempt.error
