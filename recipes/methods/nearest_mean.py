"""The nearest class mean of frozen features."""

from growkit.recipes.methods.closed_form import ClosedForm


class NearestMean(ClosedForm):
    name = "nearest-mean"
