"""The one trainer, and what it asks of a method."""
