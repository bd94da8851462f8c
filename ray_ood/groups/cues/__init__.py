"""Cues: plain properties of a row that predict its label, such as a phrase or a column's value."""
