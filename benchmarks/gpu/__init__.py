"""Checks and timings for a machine with a GPU. They need no Ray and no network."""
