"""TensorRT-LLM without an engine: its PyTorch backend loads the checkpoint in NVIDIA's unified layout."""
