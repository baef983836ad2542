"""A stand-in for the Hugging Face Hub on loopback: the few routes that list, download and stream a repository.

Run as a program, it asks `find_data` the questions in its argument and prints the answers. That takes a process of
its own, because `huggingface_hub` reads the Hub's address when it is imported.
"""

import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(
    r"(?:/api/models|(?:/api)?/datasets)?/([^/]+/[^/]+)(?:/(revision|resolve|tree|paths-info)/([^/]+)/?(.*))?"
)


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def entry_of(path, data):
    """The Hub lists a SHA-256 only for the files that it keeps outside Git."""
    entry = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if path.endswith((".safetensors", ".bin")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


@contextmanager
def serve(repositories, sent=None):
    """`repositories` maps each id to its files: {path: bytes}. Yields the address. `sent` gets each download's path."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.sent = repositories, [] if sent is None else sent
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        name, action, revision, path = route.groups() if route else (None,) * 4
        if (files := self.server.repositories.get(name)) is None:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = commit_of(files)
        if revision not in (None, "main", commit):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        entries = [entry_of(file, data) for file, data in files.items()]
        if action == "paths-info":
            return self.reply(200, [entry for entry in entries if entry["path"] in body])
        if action in (None, "revision"):
            return self.reply(200, {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if action == "tree" and not path:
            return self.reply(200, entries)
        if action == "tree" or path not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        if self.command == "GET":
            self.server.sent.append(path)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[path][int(span[1]) : int(span[2]) + 1], headers)
        return self.reply(200, files[path], headers)

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError(f"a test must not reach {arguments[0]}")


def answer(name, read=True, **options):
    from djl_neo.calibration.source import find_data
    from djl_neo.errors import InputError

    data, warnings = find_data(name, None, None, **options), []
    try:
        result = {"digest": data.digest(), "imported_datasets": "datasets" in sys.modules}
        rows = list(data.rows(warnings.append)) if read else None
        if data.reads_images:
            rows = [[len(image.read()) for image in getattr(row, "images", ())] for row in rows]
        return {**result, "rows": rows, "warnings": warnings}
    except InputError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    from djl_neo.calibration import hub

    sys.addaudithook(stay_on_loopback)
    hub.MAX_SHARDS, hub.MAX_CHARACTERS, hub.CHARACTERS_PER_IMAGE = 2, 100, 0
    print(json.dumps({key: answer(**question) for key, question in json.loads(sys.argv[1]).items()}))
