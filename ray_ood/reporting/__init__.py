"""What a person reads: tables of groups, progress and results."""
