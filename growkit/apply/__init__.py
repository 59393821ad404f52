"""Step 4: carry weights, modules and optimizers through a plan."""
