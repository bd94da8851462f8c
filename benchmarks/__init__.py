"""Each speed target beside its baseline. Run `make bench` on a quiet machine; see docs/speed.md."""
