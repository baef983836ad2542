"""Serves a TensorRT-LLM engine: a checkpoint becomes rank files, and `trtllm-build` makes an engine of them."""

STOCK_HANDLER = "djl_python.lmi_trtllm.trtllm_async_service"
