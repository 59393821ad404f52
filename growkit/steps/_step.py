"""What a user asks for: the options of one kind of growth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import nn

from growkit.errors import RequestError
from growkit.options import Flag, Texts, Whole, explain
from growkit.plan.change import Change
from growkit.trace.example import Examples

if TYPE_CHECKING:
    from growkit.steps._trial import Proof, Trial

STEPS: dict[str, type[Step]] = {}

# Options that several kinds have. The command gives such a flag to each step that takes it.
Seed = Annotated[Whole, Field(ge=0, description="Seeds the new weights.")]
Only = Annotated[
    Texts, Flag("PATTERN"), Field(description="Grow only these blocks, or what these layers write.")
]
Skip = Annotated[Texts, Flag("PATTERN"), Field(description="Leave these blocks and layers as they are.")]
Strict = Annotated[bool, Field(description="Refuse if a part fails verification, instead of leaving it out.")]


class Step(BaseModel):
    """The base class of the kinds of growth. Its fields are the options, checked when a step is made.

    A subclass that sets `kind` joins `growkit expand`: each field with a description becomes a flag.
    It implements `prove`, or else `parts`.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True)

    kind: ClassVar[str]
    # The options that ask for this kind on the command line. A kind with none is chosen by --strategy.
    amounts: ClassVar[tuple[str, ...]] = ()
    # Over its flags in the help, if "To" and the kind won't do.
    heading: ClassVar[str] = ""
    # Of the steps of one command, those with lower numbers come first.
    order: ClassVar[int] = 50
    # What `write_files` writes. If the result is one file, that goes into a folder of this name beside it.
    files: ClassVar[str] = ""

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if "kind" in vars(cls):
            STEPS[cls.kind] = cls

    def __init__(self, *values: Any, **options: Any) -> None:
        try:
            super().__init__(**dict(zip(type(self).model_fields, values, strict=False)), **options)
        except ValidationError as error:
            raise RequestError(explain(error, type(self))) from None

    @property
    def is_exact(self) -> bool:
        """Whether the step promises to keep the model's function."""
        return True

    @property
    def needs_gradients(self) -> bool:
        """Whether `prove` runs a backward pass, which lazy tensors don't allow."""
        return False

    def for_source(self, folder: Path | None) -> Step:
        """Return the step for a model that was opened from disk. `folder` is its own, if it has one."""
        return self

    @property
    def has_check(self) -> bool:
        return type(self).check is not Step.check

    def check(self, model: nn.Module, examples: Examples) -> None:
        """Raise UnreachableError if shapes alone rule the step out. `model` has none of the real weights."""

    def parts(self, model: nn.Module, earlier: Sequence[Change]) -> Iterator[Step]:
        """Yield the simpler steps that this one is made of.

        Whenever the generator goes on, `model` has been through the `earlier` changes, which are all so far.
        """
        yield self

    def prove(self, trial: Trial) -> Proof:
        """Plan the step for `trial.model` and verify it, usually by `return trial.prove(plan)`."""
        raise NotImplementedError

    def review(self, model: nn.Module, examples: Examples) -> list[str]:
        """Check the model once it has been through all of the step's parts. Return notes for the report."""
        return []

    def finish(self) -> None:
        """Change what lies outside the model, such as a tokenizer, once the whole growth has succeeded."""

    def write_files(self, folder: Path) -> list[str]:
        """Write what `finish` changed into the result's folder, over the source's files. Return notes."""
        return []
