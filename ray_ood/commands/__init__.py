"""The public functions, one for each command. `ray_ood` imports each when it is first used."""
