"""Gradient-boosted trees that a method's own loss trains. docs/trees.md gives the algorithm."""
