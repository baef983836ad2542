"""Finds what this machine offers (GPUs, cores, installed packages), and runs child processes on it."""
