"""Keep a model's attributes and configs true as it grows."""
