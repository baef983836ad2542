"""Requests and replies in LMI's schemas, for the runtimes that have no handler of LMI's. Imports no torch."""
