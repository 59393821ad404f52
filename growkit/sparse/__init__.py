"""Sparse training with frozen weights, and what builds on it."""
