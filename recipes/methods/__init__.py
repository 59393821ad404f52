"""One file a method. Every file here is imported, and so registers its method."""
