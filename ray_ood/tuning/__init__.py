"""The search: studies and their ranges, Optuna, Ray Tune, the run folder and the winners."""
