"""Reading and writing checkpoints, in the compressed-tensors layout."""
