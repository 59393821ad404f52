"""Run the old model and the grown one, and compare."""
