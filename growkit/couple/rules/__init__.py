"""One small rule for each operation says which dimensions are the same and how channels flow."""

from growkit.couple.rules import (  # noqa: F401  (importing them fills the table)
    attention,
    creation,
    dense,
    elementwise,
    indexing,
    joining,
    mixture,
    norms,
    recurrent,
    reductions,
    scattering,
    shapes,
    spatial,
)
