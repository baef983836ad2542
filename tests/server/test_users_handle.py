"""A `handle` in model.py on a runtime of our own, inside DJL Serving's real worker."""

import asyncio

import pytest

from djl_neo.errors import InputError
from djl_neo.server.users_handle import load_users_handle
from tests.server.folders import ASYNC, configure, greedy

PLAIN = """
import djl_neo
from djl_python import Output

def handle(inputs):
    if inputs.is_empty() or inputs.get_property("route") == "passed on":
        return djl_neo.handle(inputs)
    if inputs.get_property("route") == "mine":
        return Output().add_as_json({"from": "mine"})
"""
IN_ASYNC_MODE = """
import json
import djl_neo
from djl_neo.runtimes import protocol

async def handle(inputs):
    if inputs.is_empty() or inputs.get_property("route") == "passed on":
        return await djl_neo.handle(inputs)
    if inputs.get_property("route") == "mine":
        return protocol.frame(json.dumps({"from": "mine"}), "application/json", last=True)
"""


@pytest.mark.oracle
@pytest.mark.parametrize(("code", "mode"), [(PLAIN, {}), (IN_ASYNC_MODE, ASYNC)], ids=["plain", "async"])
def test_it_gets_each_request_first(start_worker, tiny_model, code, mode):
    (tiny_model / "model.py").write_text(code)
    worker = start_worker(configure(tiny_model, runtime="embedded", **mode))
    assert worker.load().code == 204
    assert worker.ask(greedy(), route="mine").json() == {"from": "mine"}
    reply = worker.ask(greedy()).json()
    assert "generated_text" in reply and worker.ask(greedy(), route="passed on").json() == reply


@pytest.mark.parametrize(
    ("code", "async_mode", "message"),
    [
        ("async def handle(inputs): ...", False, "set option.async_mode=true"),
        ("def handle(inputs): ...", True, "not `async def`"),
        ("import no_such_module", True, "cannot be imported .*no_such_module"),
    ],
)
def test_one_that_cannot_be_called_fails_the_start(tmp_path, code, async_mode, message):
    (tmp_path / "model.py").write_text(code)
    with pytest.raises(InputError, match=message):
        asyncio.run(load_users_handle(tmp_path, async_mode).first_call(None, async_mode))
