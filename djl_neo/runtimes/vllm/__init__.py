"""The runtime that hands the checkpoint to LMI's vLLM handler."""
