"""The stored format, compressed-tensors: building, writing and reading it."""
