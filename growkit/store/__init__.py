"""The checkpoint format, which docs/formats.md describes."""
