"""RanPAC (McDonnell et al. 2023) on frozen features: a random ReLU layer, then ridge regression."""

from growkit.recipes.methods.closed_form import ClosedForm


class RanPAC(ClosedForm):
    name = "ranpac"
