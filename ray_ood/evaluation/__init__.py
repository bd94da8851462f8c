"""Group metrics, and the rules that select a model by them. No Ray here."""
