"""Lists the backends."""

from djl_neo.runtimes.embedded.backend import EMBEDDED
from djl_neo.runtimes.trtllm.backend import TRTLLM
from djl_neo.runtimes.trtllm_pytorch.backend import TRTLLM_PYTORCH
from djl_neo.runtimes.vllm.backend import VLLM

# In the order in which `option.runtime=auto` prefers them.
BACKENDS = {backend.name: backend for backend in (TRTLLM, TRTLLM_PYTORCH, VLLM, EMBEDDED)}
GPU_BACKENDS = tuple(backend for backend in BACKENDS.values() if backend.needs_gpu)
FALLBACK = EMBEDDED  # where none of those is installed
USUAL_TARGET = VLLM  # of `plan` and `deploy`, where no GPU runtime is named. Its image also runs the fallback

# An image ignores the lines that another needs, so a folder with all of them suits any.
ANY_IMAGE_LINES = {key: value for backend in GPU_BACKENDS for key, value in backend.required_lines.items()}
