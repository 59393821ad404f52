"""All that knows a library by name."""
