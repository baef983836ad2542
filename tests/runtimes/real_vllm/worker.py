"""For vLLM's own server, whose workers import what --worker-extension-cls names."""

from tests.runtimes.real_vllm import kernels

kernels.stand_in_for_int4_products()


class WithStandIns:
    pass
