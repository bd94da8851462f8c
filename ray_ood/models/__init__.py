"""Heads, pretrained backbones, and their saved form. No Ray here."""
