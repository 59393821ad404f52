"""The settings that all runs share, and how what a user wrote is checked."""
