"""Serves a checkpoint with LMI's vLLM handler."""

STOCK_HANDLER = "djl_python.lmi_vllm.vllm_async_service"
