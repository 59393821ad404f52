"""Step 1: record one real forward pass as a torch.fx graph."""
