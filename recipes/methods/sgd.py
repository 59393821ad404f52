"""Fine-tuning: the lower bound, which does nothing against forgetting."""

from growkit.recipes.methods.base import Method


class SGD(Method):
    pass
