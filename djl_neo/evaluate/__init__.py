"""Measuring a checkpoint: what it lost against the original, and the probes that check a runtime against it."""
