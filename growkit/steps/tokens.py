"""New tokens: the tokenizer, the embeddings and the head grow together."""

import itertools
import json
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from torch import nn

from growkit.apply.token_rows import STARTS, new_rows
from growkit.errors import RequestError, VerificationError, refusing, some
from growkit.integrations import tokenizers
from growkit.integrations.tokenizer_extension import Extension, extension_for, pieces_of
from growkit.options import Flag, Texts
from growkit.plan.change import Change
from growkit.plan.resizing import AxisGrowth, Fill, Run, TensorGrowth
from growkit.plan.vocabulary import Rows, Side, Vocabulary
from growkit.steps._plan import Attributes, Count, Plan
from growkit.steps._step import Step
from growkit.steps._trial import Proof, Tensors, Trial
from growkit.trace.lazy import LazyTensor, values_of
from growkit.trace.tensors import named_tensors
from growkit.verify.old_tokens import on_old_tokens, probability_taken
from growkit.verify.reference import Reference, run

_MOST_TOKENS, _LONGEST_TOKEN, _LARGEST_FILE = 200_000, 256, 20_000_000


def read_tokens(name: str) -> list[str]:
    """Read a file with one token a line. Empty lines, and spaces around a token, don't count."""
    try:
        with open(name, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise RequestError(f"{name} is past the limit of {_LARGEST_FILE // 10**6} MB")
        text = unicodedata.normalize("NFC", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise RequestError(f"can't read {name}: {error.strerror}") from error
    except UnicodeError as error:
        raise RequestError(f"{name} is not UTF-8 text; save it as that") from error
    # Files that were joined have a byte order mark at the start of each part.
    lines = [line.removeprefix("\ufeff").strip() for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        if odd := [character for character in line if unicodedata.category(character) == "Cc"]:
            raise RequestError(f"line {number} of {name} has {odd[0]!r} in it; give one token a line")
    if not any(lines):
        raise RequestError(f"{name} has no tokens; give one a line")
    return [line for line in lines if line]


def _tokenizer(value: Any) -> Any:
    return None if value is None else tokenizers.tokenizer_in(value)


class Tokens(Step):
    """Add tokens to a model and its tokenizer. The old tokens keep their ids and their logits.

    Padding rows are used first. Each new row starts from those of the pieces that the token was cut into.

    Args:
        tokens: Markers such as "<tool>", which match anywhere, and words, which match only as a whole.
        tokenizer: The model's own, of transformers or tokenizers. It is extended if the growth succeeds.
    """

    kind = "tokens"
    amounts = ("tokens",)
    order = 90
    files = "tokenizer"

    tokens: Annotated[
        Texts,
        Flag("FILE", is_repeated=False, parse=read_tokens),
        Field(description="Tokens to add to the model and its tokenizer, one a line."),
    ]
    tokenizer: Annotated[
        Any,
        BeforeValidator(_tokenizer),
        Flag("SOURCE", parse=tokenizers.open_tokenizer),
        Field(description="The tokenizer's folder, file or hub id, if it is not with the model."),
    ] = None
    _extension: Extension = PrivateAttr()

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        if not 0 < len(self.tokens) <= _MOST_TOKENS:
            raise RequestError(f"give from 1 to {_MOST_TOKENS:,} tokens; got {len(self.tokens):,}")
        if odd := [token for token in self.tokens if not 0 < len(token) <= _LONGEST_TOKEN]:
            raise RequestError(f"a token has from 1 to {_LONGEST_TOKEN} characters; got {odd[0]!r:.60}")
        return self

    def for_source(self, folder: Path | None) -> Step:
        if self.tokenizer is not None:
            return self
        if folder is None or not tokenizers.has_tokenizer(folder):
            raise RequestError("the source has no tokenizer with it; name one with --tokenizer")
        return self.model_copy(update={"tokenizer": tokenizers.open_tokenizer(folder)})

    def parts(self, model: nn.Module, earlier: Sequence[Change]) -> Iterator[Step]:
        if self.tokenizer is None:
            raise RequestError("Tokens needs the model's tokenizer: Tokens(tokens, tokenizer)")
        yield self

    def prove(self, trial: Trial) -> Proof:
        count = tokenizers.id_count(self.tokenizer)
        vocabulary = Vocabulary(trial.model, trial.trace, tokenizers.base_count(self.tokenizer), count)
        # A word may take two ids, with a space before it and without.
        first = vocabulary.first_free_id(2 * len(self.tokens))
        config = next((vars(m)["config"] for _, m in trial.trace.modules if "config" in vars(m)), None)
        self._extension = extension = extension_for(self.tokenizer, self.tokens, first, config)
        trial.notes += extension.notes
        plan = TokensPlan.of(vocabulary, extension.ids or range(count, count), trial.notes)
        tensors = self._grown(trial, plan, vocabulary)
        trial.reference = plan.comparable(trial.reference, trial.model)
        found = trial.difference(plan, tensors)
        probability = probability_taken(trial.reference)
        if not trial.passes(plan, found):
            raise VerificationError(f"the old tokens' results don't stay with new tokens: {trial.failure}")
        if plan.first < plan.stop:
            _check_new_id(trial, plan, tensors, vocabulary)
        proof = trial.proof(plan, tensors, found)
        proof.report.new_token_probability = probability
        return proof

    def _grown(self, trial: Trial, plan: "TokensPlan", vocabulary: Vocabulary) -> Tensors:
        """Make the grown tensors, with the new tokens' rows in them."""
        # The tokenizer may be ahead of the model, with tokens that have no rows yet.
        behind = range(plan.ids.start, plan.first)
        pieces = dict(enumerate(pieces_of(self.tokenizer, behind) + self._extension.pieces, behind.start))
        tensors, old, stored = trial.grow(plan), named_tensors(trial.model), trial.model.state_dict().keys()
        for name, tensor in tensors.items():
            # What is not stored has to come out the same when the plan is replayed.
            if name in stored and tensor.is_floating_point():
                _start(tensor, old[name], vocabulary.tensors[name], plan.first, pieces)
        return tensors

    def finish(self) -> None:
        self._extension.apply(self.tokenizer)

    def write_files(self, folder: Path) -> list[str]:
        return tokenizers.write_tokenizer(self.tokenizer, folder, bool(self._extension.entries))


def _start(
    new: torch.Tensor, old: torch.Tensor, rows: Rows, first: int, pieces: dict[int, list[int]]
) -> None:
    """Write the new tokens' rows into the grown tensor. Further new rows are padding, and get the mean."""
    first = min(first, rows.size)
    ids = sorted({index for index in pieces if index >= first}.union(range(rows.size, new.shape[rows.axis])))
    table = values_of(old).movedim(rows.axis, 0)[:first]
    values = new_rows(table, [pieces.get(index, []) for index in ids], STARTS[rows.side])

    def write(tensor: torch.Tensor) -> None:
        tensor.movedim(rows.axis, 0)[ids] = values.to(tensor.dtype)

    if isinstance(new, LazyTensor):
        new.then(write)
    else:
        write(new)


def _check_new_id(trial: Trial, plan: "TokensPlan", tensors: Tensors, vocabulary: Vocabulary) -> None:
    """Refuse a model whose code can't read a new token, or cuts the logits to the old ones."""
    places, named = itertools.count(), vocabulary.named_ids()

    def with_new_id(ids: torch.Tensor) -> torch.Tensor:
        plain = (
            [index for index in ids.unique().tolist() if index not in named]
            if next(places) in vocabulary.inputs
            else []
        )
        return ids.masked_fill(ids == plain[len(plain) // 2], plan.stop - 1) if len(plain) > 2 else ids

    with (
        trial.installed(plan, tensors) as grown,
        refusing(VerificationError, "the model's code fails on a new token"),
    ):
        outputs = run(grown, trial.examples[0].map(with_new_id))
    widths = {output.shape[-1] for output in outputs if output.is_floating_point() and output.ndim}
    if plan.logits and vocabulary.count in widths and max(widths) < plan.stop:
        raise VerificationError(
            f"the model's code fixes its logits at {vocabulary.count:,}; "
            "take that number from a `vocab_size` attribute"
        )


class TokensPlan(Plan):
    kind = "tokens"

    # The new tokens' ids are from `first` up to `stop`.
    first: Count
    stop: Count
    # For each tensor, its axis along the vocabulary, with the old size and the new.
    tensors: dict[str, tuple[Count, Count, Count]]
    # The numbers of logits, before and after.
    logits: list[Count] = Field(default_factory=list)
    attributes: Attributes = Field(default_factory=dict)

    @classmethod
    def of(cls, vocabulary: Vocabulary, ids: range, notes: list[str]) -> Self:
        sizes, attributes = vocabulary.grown(ids.stop, notes)
        rows = {name: own for name, own in vocabulary.tensors.items() if ids or sizes[name] > own.size}
        heads = [name for name, own in rows.items() if own.side is not Side.INPUT]
        return cls(
            first=ids.start,
            stop=ids.stop,
            tensors={name: (axis, size, sizes[name]) for name, (axis, size, _) in rows.items()},
            logits=sorted({size for name in heads for size in (rows[name].size, sizes[name], ids.stop)}),
            attributes=attributes,
        )

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if any(not 0 < old <= new >= self.stop >= self.first > 0 for _, old, new in self.tensors.values()):
            raise ValueError("the rows don't fit the ids")
        return self

    @property
    def ids(self) -> range:
        """All ids that get a new row in some tensor."""
        grown = [(old, new) for _, old, new in self.tensors.values() if new > old]
        return range(
            min([self.first, *(old for old, _ in grown)]), max([self.stop, *(new for _, new in grown)])
        )

    def record(self) -> Change:
        def growth(axis: int, old: int, new: int) -> TensorGrowth:
            reused = range(min(self.first, old), min(self.stop, old))
            return TensorGrowth((AxisGrowth(axis, (Run(old, new - old, old, Fill.ZERO),), reused),))

        tensors = {name: growth(*sizes) for name, sizes in self.tensors.items()}
        return Change(tensors=tensors, attributes=self.attributes)

    def check_after(self, earlier: Sequence[Plan]) -> None:
        for plan in earlier:
            if isinstance(plan, TokensPlan) and plan.stop > self.first and plan.tensors.keys() & self.tensors:
                raise RequestError(
                    f"the model has tokens up to id {plan.stop - 1} that this tokenizer lacks; pass the "
                    "tokenizer that was extended, and give the tokens of one growth in one Tokens step"
                )

    def comparable(self, reference: Reference, model: nn.Module) -> Reference:
        return on_old_tokens(reference, model, self.ids, self.logits) if self.tensors else reference

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(
            tensors={name: sizes for name, sizes in self.tensors.items() if name not in names},
            attributes={path: values for path, values in self.attributes.items() if path not in names},
        )

    def describe(self, layers: Sequence[str]) -> str:
        if not self.tensors:
            return ""
        _, old, new = min(self.tensors.values(), key=lambda sizes: sizes[1])
        count, reused = self.stop - self.first, max(0, min(self.stop, old) - self.first)
        ids = f"id {self.first}" if count == 1 else f"ids {self.first} to {self.stop - 1}"
        tokens = (
            f"Added {count:,} token{'s' * (count > 1)} ({ids})" if count else "Added rows for the tokenizer"
        )
        padding = f", {reused:,} in padding rows" * bool(reused)
        return f"{tokens}{padding}. Rows: {old:,} -> {new:,} in {some(list(self.tensors))}"
