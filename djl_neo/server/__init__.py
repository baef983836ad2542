"""Runs inside DJL Serving (a worker's start, log and self-test), and launches the server for `djl-neo serve`."""
