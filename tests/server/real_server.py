"""The real DJL Serving on a user's own folder, as a container starts it."""

import http.client
import json
import os
import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from djl_neo.host.processes import tethered
from djl_neo.server.installation import find_java
from djl_neo.server.launch import HOST, READY, server_command
from tests.server.worker import PATIENCE, REPOSITORY, Answer, Log


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def send(port, body, headers=None, path="/invocations", method="POST"):
    """A connection on which the request has gone out."""
    connection = http.client.HTTPConnection(HOST, port, timeout=PATIENCE)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
    return connection


def ask(port, *arguments, **keywords):
    with closing(send(port, *arguments, **keywords)) as connection:
        reply = connection.getresponse()
        return Answer(reply.status, reply.reason, reply.getheader("Content-Type"), [reply.read().decode()])


class Server:
    def __init__(self, installation, model, environment=None):
        self.port, self.resources = free_port(), ExitStack()
        self.work = Path(self.resources.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        command, variables = server_command(find_java(), installation, model, self.port, self.work)
        variables |= environment or {}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(REPOSITORY)]))
        self.process = self.resources.enter_context(tethered(command, variables, self.work))
        self.log = Log(self.process.stdout)

    def ready(self):
        self.log.wait_for(READY)
        return self

    def ask(self, *arguments, **keywords):
        return ask(self.port, *arguments, **keywords)

    def stop(self):
        self.process.terminate()
        self.log.wait_for_end()
        self.resources.close()
