"""Implements LMI's requests and replies, for runtimes that have no handler of LMI's. Imports no torch."""
