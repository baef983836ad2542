"""Serves a checkpoint with torch in one process, behind LMI's schemas. It emulates any format on any hardware."""

LONGEST_DEFAULT_SEQUENCE = 4096
