"""The default of `growkit learn`: new channels that learn the first task, side channels, and LDA."""

from growkit.recipes.methods.closed_form import ClosedForm


class Grow(ClosedForm):
    name = "grow"
