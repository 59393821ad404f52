"""Teach a pretrained model classes from folders of photos, one lesson after another."""
