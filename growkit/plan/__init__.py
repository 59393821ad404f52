"""Step 3: decide how far each group grows and what its new entries hold."""
