"""Names that the command line needs without importing torch."""

import pkgutil
from pathlib import Path

INITS = ("preserve", "random", "zero", "split", "gradmax", "copy")
DTYPES = ("float32", "float16", "bfloat16", "float64")
# Each public file in steps/ is a kind of growth.
STRATEGIES = tuple(
    file.name
    for file in pkgutil.iter_modules([str(Path(__file__).with_name("steps"))])
    if file.name[0] != "_"
)
