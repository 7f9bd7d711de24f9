"""A mock of the Hub on loopback, for the real client."""

import hashlib
import http.server
import json
import socket
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import huggingface_hub.constants
import pytest

COMMIT = "c" * 40
PIECE = bytes(16 << 10)


def blob_of(path):
    return hashlib.sha256(f"{path.name} {path.stat().st_mtime_ns}".encode()).hexdigest()


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folder` as the repository owner/repo. Like some mirrors, it may ignore ranges."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        # So that what was sent is close to what was read.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, len(PIECE))
        self.folder = folder
        self.fetched = []
        self.sent_bytes = 0
        self.takes_ranges = True
        self.requests = []
        self.stalls = lambda path: False
        self.closing = threading.Event()
        self.refuses = lambda path: False
        self.hung_up = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, size, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_json(self, value):
        content = json.dumps(value).encode()
        self.answer(200, len(content))
        self.wfile.write(content)

    def send_tree(self, folder, pattern):
        self.send_json(
            [
                {
                    "type": "file" if path.is_file() else "directory",
                    "path": path.relative_to(self.server.folder).as_posix(),
                    "size": path.stat().st_size,
                    "oid": blob_of(path),
                }
                for path in folder.glob(pattern)
            ]
        )

    def send_file(self, name):
        hub = self.server
        size = (path := hub.folder / name).stat().st_size
        if hub.takes_ranges and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            with path.open("rb") as file:
                file.seek(first)
                part = file.read(last + 1 - first)
            self.answer(206, len(part), **{"Content-Range": f"bytes {first}-{last}/{size}"})
            hub.sent_bytes += self.wfile.write(part)
            return
        self.answer(200, size, ETag=blob_of(path))
        if self.command == "HEAD":
            return
        hub.fetched.append(name)
        with (hub.folder / name).open("rb") as file:
            try:
                while piece := file.read(len(PIECE)):
                    self.wfile.write(piece)
                    hub.sent_bytes += len(piece)
            except ConnectionError:
                hub.hung_up.set()

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        match unquote(url.path).split("/")[1:]:
            case _ if hub.stalls(url.path):
                hub.closing.wait()
            case _ if hub.refuses(url.path):
                self.answer(403, 0)
            case ["api", "models", "owner", "repo"] | [
                "api",
                "models",
                "owner",
                "repo",
                "revision",
                _,
            ]:
                self.send_json({"id": "owner/repo", "sha": COMMIT})
            case ["api", "models", "owner", "repo", "tree", _, *parts]:
                is_recursive = "recursive=true" in url.query.lower()
                self.send_tree(hub.folder.joinpath(*parts), "**/*" if is_recursive else "*")
            case ["owner", "repo", "resolve", _, *parts]:
                self.send_file("/".join(parts))
            case _:
                self.answer(404, 0)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "remote").mkdir()
    with Hub(tmp_path / "remote") as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        # The client's functions are methods of an object that read the endpoint at import.
        monkeypatch.setattr(huggingface_hub.list_repo_files.__self__, "endpoint", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # which has read the proxy's variables
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()
        huggingface_hub.close_session()
