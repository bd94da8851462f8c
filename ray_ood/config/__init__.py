"""Experiment files: their syntax, their sections and their ranges."""
