"""Names that the command line needs without importing torch."""

INITS = ("preserve", "random", "zero", "split", "gradmax")
STRATEGIES = ("widen", "lateral", "depth")
DTYPES = ("float32", "float16", "bfloat16", "float64")
