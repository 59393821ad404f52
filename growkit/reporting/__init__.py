"""The report, its tables and the picture."""
