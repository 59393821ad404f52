"""Runs the passes in order: analyse a model, prove a growth, put it into effect."""
