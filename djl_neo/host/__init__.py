"""What this machine offers: GPUs, cores and arithmetic."""
