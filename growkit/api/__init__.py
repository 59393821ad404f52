"""The public verbs. Each is a short function over the pipeline."""
