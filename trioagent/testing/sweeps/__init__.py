"""Fault sweeps: run a scenario once for every scheduler step, with a fault at that step."""
