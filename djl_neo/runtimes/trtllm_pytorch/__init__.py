"""Serves with TensorRT-LLM's PyTorch backend, which needs no engine and loads NVIDIA's unified layout."""
