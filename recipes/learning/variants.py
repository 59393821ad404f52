"""The methods of `growkit learn`. This file is read for --help, so it imports no torch."""

from typing import Literal, NamedTuple


class Variant(NamedTuple):
    head: Literal["nearest_mean", "discriminant", "ridge"]
    grows: bool = False
    projects: bool = False


METHODS = {
    "grow": Variant("discriminant", grows=True),
    "lda": Variant("discriminant"),
    "ranpac": Variant("ridge", projects=True),
    "nearest-mean": Variant("nearest_mean"),
}
DEFAULT_METHOD = "grow"
