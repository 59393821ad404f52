"""The SparseGrow paper's experiments, and the page that judges its claims."""
