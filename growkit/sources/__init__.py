"""From a path or a name to a model, and back."""
