"""A background queue, to read the next layer and write the previous one while a GPU computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")


class BackgroundQueue:
    """Runs jobs in order, on a thread and a CUDA stream of their own.

    On a CPU a job runs when its result is asked for: the kernel already reads ahead and writes behind, and a second
    thread would only take the first one's cores and hold a second layer in memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A new thread starts on GPU 0, and would open a context there. None is started on a CPU.
        self._thread = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))

    def __enter__(self) -> "BackgroundQueue":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    @property
    def overlaps(self) -> bool:
        return self._stream is not None

    def start(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Starts `job` after the device's work so far. Call what this returns, once, for the result."""
        stream = self._stream
        if stream is None:
            return job
        stream.wait_stream(torch.cuda.current_stream(stream.device))

        def on_stream() -> Result:
            with torch.cuda.stream(stream):
                result = job()
            stream.synchronize()
            return result

        future: Future[Result] = self._thread.submit(on_stream)
        return future.result
