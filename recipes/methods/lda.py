"""Linear discriminant analysis with shrinkage, on frozen features."""

from growkit.recipes.methods.closed_form import ClosedForm


class LDA(ClosedForm):
    name = "lda"
