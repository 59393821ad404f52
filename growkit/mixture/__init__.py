"""growkit's own mixture of experts, for models that no library has a mixture class for."""
