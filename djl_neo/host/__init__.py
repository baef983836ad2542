"""What this machine offers: GPUs, cores, arithmetic, installed packages and child processes."""
