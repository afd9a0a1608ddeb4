"""A stand-in for a data set on the Hugging Face hub, on loopback, with a delay in each request."""

import collections
import contextlib
import http.server
import json
import re
import threading
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

DELAY_SECONDS = 0.04
_PAGE = 1000


class Hub(http.server.ThreadingHTTPServer):
    """Serves `files` under any data set's name.

    Attributes:
      requests: how many there were for each file, and for "the API".
      sent: the bytes of files that it has sent.
      failures: for a file, how many more requests to answer with an error.
    """

    request_queue_size = 128

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.sent = files, 0
        self.requests, self.failures = collections.Counter[str](), collections.Counter[str]()
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def environment(self) -> dict[str, str]:
        """For a client's process."""
        unsent = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return {"HF_ENDPOINT": self.url, "NO_PROXY": "127.0.0.1", **unsent}

    def handle_error(self, *_: Any) -> None:
        """Clients are killed in the middle of a request."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def do_GET(self) -> None:
        time.sleep(DELAY_SECONDS)
        path, _, page = urllib.parse.unquote(self.path).partition("?")
        if file := re.fullmatch(r"/datasets/[^/]+/[^/]+/resolve/main/(.*)", path):
            self._send_file(file[1])
            return
        self.server.requests["the API"] += 1
        if tree := re.fullmatch(r"/api/datasets/[^/]+/[^/]+/tree/main/?(.*)", path):
            self._send_listing(tree[1], urllib.parse.parse_qs(page))
        else:
            self._send(200, json.dumps({"id": "owner/name"}).encode())

    def _send_file(self, name: str) -> None:
        hub = self.server
        hub.requests[name] += 1
        if hub.failures[name] > 0:
            hub.failures[name] -= 1
            self._send(503, b"")
            return
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        hub.sent += len(content := hub.files[name][first : last + 1])
        self._send(206, content)

    def _send_listing(self, folder: str, query: Mapping[str, list[str]]) -> None:
        entries, prefix = {}, f"{folder}/".lstrip("/")
        for name, content in self.server.files.items():
            if name.startswith(prefix):
                child, is_folder, _ = name.removeprefix(prefix).partition("/")
                kind = "directory" if is_folder else "file"
                entries[prefix + child] = {"type": kind, "size": len(content), "oid": "0"}
                if query.get("recursive", [""])[0].lower() == "true":
                    entries[name] = {"type": "file", "size": len(content), "oid": "0"}
        if not entries:
            self._send(404, b"{}", **{"X-Error-Code": "EntryNotFound"})
            return
        first = int(query.get("cursor", ["0"])[-1])
        listing = [{"path": name, **facts} for name, facts in entries.items()][first:]
        following = f'<{self.server.url}{self.path}&cursor={first + _PAGE}>; rel="next"'
        link = {"Link": following} if listing[_PAGE:] else {}
        self._send(200, json.dumps(listing[:_PAGE]).encode(), **link)

    def _send(self, status: int, content: bytes, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def serving(files: Mapping[str, bytes]) -> Iterator[Hub]:
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
