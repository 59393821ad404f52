"""Step 6: read checkpoints, find their architecture, and write grown models."""
