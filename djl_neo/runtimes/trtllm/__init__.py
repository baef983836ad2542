"""The TensorRT-LLM runtime: a checkpoint becomes rank files, and `trtllm-build` makes an engine of them."""
