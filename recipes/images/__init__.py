"""Find image files, read them, and scale them as a model wants."""
