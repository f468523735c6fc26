"""The commands that build on a run: `new`, `repro`, `bench` and `mutate`."""
