"""Measuring a checkpoint: what it lost against the original, and the probes that check a runtime against it."""

# Of a report's figures. Version 1, which no report names, packed all text into sequences of one length.
SCORING_VERSION = 2
MAX_CHANGED_REPLIES = 5.0  # percent of the sure ones, by default
FEWEST_SURE = 20  # replies, for that share to be judged
