"""What the rules learn about each tensor of a trace: its layouts, and how its channels are computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import fx

from growkit.couple.holds import Hold
from growkit.couple.layout import Layout, size_of
from growkit.trace.sizes import Guard, Origin


class Role(Enum):
    """What a parameter or buffer does, which decides its new entries when nothing else does."""

    DENSE = auto()  # the weight of a convolution or matrix product
    TABLE = auto()  # embeddings and tokens
    BIAS = auto()  # the bias of a dense layer
    SHIFT = auto()
    SCALE = auto()
    UNIT = auto()  # starts at one, as a norm's gain or variance does
    OTHER = auto()


@dataclass(eq=False, slots=True)
class Leaf:
    """A parameter or buffer."""

    name: str
    axes: list[Layout]
    trainable: bool
    role: Role | None = None
    summed_axes: set[int] = field(default_factory=set)
    written_axes: set[int] = field(default_factory=set)
    # Times the square of any constant that the weight is multiplied by.
    fan_in: float = 1
    # The row of an embedding that gets no gradient.
    padding_row: int | None = None
    layer: str = field(init=False)

    def __post_init__(self) -> None:
        owner, parametrized, _ = f".{self.name}".partition(".parametrizations.")
        self.layer = (owner[1:] if parametrized else self.name.rpartition(".")[0]) or self.name


class Centred(NamedTuple):
    """`value` minus its mean along `axis`."""

    value: Value
    axis: int


Factor = Any  # a Value, a Centred or a number


@dataclass(eq=False, slots=True)
class Flow:
    """How a value depends on others: a sum of products, times any function of the gates.

    This is all that the fills need to know. A linear layer is `[[x, weight], [bias]]`; GELU is
    `[[x]]` gated by x, which keeps zeros but not means; a sigmoid is `[[1]]` gated by x.
    """

    terms: Sequence[Sequence[Factor]]
    gates: Sequence[Value] = ()
    # The terms sit side by side, as after `cat`, and are not added up.
    side_by_side: bool = False
    # No gradient passes where the input is zero, as in ReLU.
    flat_at_zero: bool = False
    # Scaling the gates by s scales the result by s to this power, if there is such a power.
    gate_power: float | None = None
    # The axes of operands that are summed over, each with the part of its layout that is.
    summed: Sequence[tuple[Value, int, Layout]] = ()
    # Worked out once, so a flow must not be changed.
    _operands: list[Value] | None = None

    def operands(self) -> list[Value]:
        if self._operands is None:
            found: dict[Any, Any] = {}
            for term in (*self.terms, self.gates):
                for factor in term:
                    if type(factor) is Value:
                        found[factor] = None
                    elif type(factor) is Centred:
                        found[factor.value] = None
            self._operands = list(found)
        return self._operands


@dataclass(eq=False, slots=True)
class Value:
    axes: list[Layout]
    flow: Flow | None
    order: int
    # Computed from parameters and constants alone.
    static: bool
    # The parameter or buffer that this is, or is a rearranged or masked form of.
    leaf: Leaf | None = None
    node: fx.Node | None = None
    users: list[Value] = field(default_factory=list)
    is_output: bool = False
    # The constant that `leaf` has been multiplied by.
    scale: float = 1.0

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> list[int]:
        return list(map(size_of, self.axes))


class Port(NamedTuple):
    value: Value
    axis: int

    @property
    def layout(self) -> Layout:
        return self.value.axes[self.axis]


class Mixing(Enum):
    """The ways in which an operation combines the channels of an axis."""

    SUM = auto()
    MEAN = auto()
    VARIANCE = auto()
    EXTREME = auto()
    LAYER_NORM = auto()
    RMS_NORM = auto()
    # A statistic that only whole copies of the axis leave unchanged.
    MOMENTS = auto()


@dataclass(eq=False, slots=True)
class Mix:
    """A place where channels are combined, so that new ones could disturb the old result."""

    kind: Mixing
    layout: Layout
    # For a sum of products, each factor; otherwise the one value that is reduced.
    ports: list[Port]
    result: Value
    where: str
    eps: Any = 0.0
    # What a variance takes off its count.
    correction: int = 0


class Heads(Enum):
    """How much of the inside of attention heads and of a norm's groups may grow."""

    # Only their number.
    WHOLE = auto()
    # Also their size, and the query heads for each key head.
    OPEN = auto()
    # The latter even where there is one query head for each key head so far.
    UNGROUPED = auto()


class Equation(NamedTuple):
    """Two sizes that have to stay equal."""

    left: Layout | Origin
    right: Layout | Origin
    why: Hold


@dataclass
class Coupling:
    """Everything that the rules found out about one trace."""

    values: dict[fx.Node, Value] = field(default_factory=dict)
    leaves: dict[str, Leaf] = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    mixes: list[Mix] = field(default_factory=list)
    # Products of two activations, such as attention scores, and where they are.
    scores: list[tuple[Value, str]] = field(default_factory=list)
    # The eps attributes that come from a config's field, with that field; and those that have to stay.
    eps_fields: dict[str, str] = field(default_factory=dict)
    fixed_eps: set[str] = field(default_factory=set)
    # The model is a stock one of torchvision or timm, and not of a class that the user constructs.
    is_built_by_name: bool = False
    # The weights under spectral norm.
    spectral: set[str] = field(default_factory=set)
    heads: Heads = Heads.WHOLE
    # The scores inside each call of an attention kernel.
    kernel_scores: dict[fx.Node, Value] = field(default_factory=dict)
    equations: list[Equation] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    # Each dense layer's result, with its weight and the axis that the weight writes.
    writers: list[tuple[Port, Leaf, int]] = field(default_factory=list)
    # The layouts of the weight that each module called a dense operation with.
    module_weights: dict[str, list[Layout]] = field(default_factory=dict)
    # The model's numeric attributes by path.
    numbers: dict[str, Any] = field(default_factory=dict)
    # Size attributes that follow a layer's weight though no forward pass may read them.
    declared: dict[str, Any] = field(default_factory=dict)
    # Also those that a rule made on the way to its result.
    all_values: list[Value] = field(default_factory=list)

    def new_value(self, axes: Sequence[Layout], flow: Flow | None, static: bool = True) -> Value:
        value = Value(list(axes), flow, len(self.all_values) + 1, static)
        self.all_values.append(value)
        if flow:
            for operand in flow.operands():
                operand.users.append(value)
                value.static &= operand.static
        return value

    def release(self) -> None:
        """Values and their users refer to each other. Apart, they are freed with no search for cycles."""
        for value in self.all_values:
            value.users.clear()
