"""The formatters in model.py on our own runtimes, inside DJL Serving's real worker."""

import pytest

from tests.server.folders import ASYNC, FORMATTERS, Image, configure

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("runtime", ["embedded", "trtllm_pytorch"])
def test_they_reshape_requests_and_replies(start_worker, tiny_model, tmp_path, runtime):
    (tiny_model / "model.py").write_text(FORMATTERS)
    in_image = runtime == "trtllm_pytorch"
    environment = Image(tmp_path / "image", "trtllm", "1.3.0").environment if in_image else {}
    worker = start_worker(configure(tiny_model, runtime=runtime, **ASYNC if in_image else {}), environment)
    assert worker.load().code == 204

    reply = worker.ask({"question": "the river"}).json()
    assert (reply["object"], reply["tokens"]) == ("text_completion", 3)
    assert worker.ask(b"the river", **{"Content-Type": "text/plain"}).json() == reply
    *pieces, last = worker.ask({"question": "the river", "stream": True}).lines()
    assert "".join(piece["piece"] for piece in pieces) == reply["answer"] and last == {"done": True}
    assert worker.ask({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}).json()["tokens"] == 2

    for body in ({"question": 7}, {"prompt": "a", "max_tokens": 1}):
        failed = worker.ask(body)
        assert failed.code == 424 and failed.message.startswith("Custom formatter failed: ")
