"""The measures of Lopez-Paz and Ranzato (2017). R[i][j] is the accuracy on task j after learning task i."""

from collections.abc import Sequence
from statistics import fmean


def summarise(matrix: Sequence[Sequence[float]], untrained: Sequence[float]) -> dict[str, float]:
    """`untrained` has each task's accuracy before any training. With one task both transfers are zero."""
    earlier = range(len(matrix) - 1)
    return {
        "aac": fmean(matrix[-1]),
        "bwt": fmean([matrix[-1][i] - matrix[i][i] for i in earlier] or [0]),
        "fwt": fmean([matrix[i][i + 1] - untrained[i + 1] for i in earlier] or [0]),
        # A method that learns nothing forgets nothing, so BWT means little without this.
        "just_learned": fmean(row[i] for i, row in enumerate(matrix)),
    }
