"""Step 2: find the channels that have to grow together."""
