"""Data set loaders, and a file server on the loopback address that replaces all remote hosts."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from utils.data import download, sources
from utils.data.image_set import ImageSet, Split
from utils.data_manager import DataManager
from utils.engine.settings import ProtocolSettings

STREAM_SETTINGS = {"stream": "si_blurry", "stream_tasks": 3, "eval_period": 10}
HTML_PAGE = b"<html><body>Sign in to continue</body></html>"


def load_dataset(root, dataset="folder", **overrides):
    """Return the `ImageSet` of `dataset` with `root` as its `data_root`."""
    values = {"dataset": dataset, "data_root": str(root)} | overrides
    return sources.load_dataset(ProtocolSettings.parse(values))


def read_split_contents(images):
    """Return the file contents of the training split and of the test split, as two sets."""
    splits = (images.train, images.test)
    return [{Path(path).read_bytes() for path in split.data} for split in splits]


def create_index_data_manager(seed=1, **overrides):
    """Return tasks of 3, 1 and 1 classes with 16 samples each. A sample's data is its index."""
    split = Split(np.arange(80), np.repeat(np.arange(5), 16))
    images = ImageSet(["ant", "bee", "cat", "dog", "elk"], split, split, "")
    return DataManager("folder", True, seed, 3, 1, overrides, images)


def list_training_samples(data):
    """Return the training data of each task as a list."""
    return [data.get_task(task).train[0].tolist() for task in range(data.nb_tasks)]


def list_files_except_locks(directory):
    """Return the sorted names in `directory`, without lock files."""
    return sorted(path.name for path in directory.iterdir() if not path.name.endswith(".lock"))


class FileServer(ThreadingHTTPServer):
    """Serves `files` by path, records the requests, and simulates faults."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requested_paths = []
        self.range_offsets = []
        self.error_statuses = []
        """Each request pops and returns one of these, until the list is empty."""
        self.max_response_bytes = None
        self.supports_ranges = True
        self.stalls = False

    def publish(self, key, content):
        """Serve `content` at the first URL of `sources.REMOTES[key]`, and expect its checksum."""
        remote = sources.REMOTES[key]
        self.files[f"/{remote.name}"] = content
        checksum = hashlib.new(remote.algorithm, content).hexdigest()
        sources.REMOTES[key] = replace(remote, checksum=checksum)


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requested_paths.append(self.path)
        content = server.files.get(self.path)
        if server.error_statuses or content is None:
            self.send_error(server.error_statuses.pop() if server.error_statuses else 404)
            return
        offset = 0
        if content == HTML_PAGE:
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
        elif server.supports_ranges and "Range" in self.headers:
            offset = int(self.headers["Range"].strip("bytes=-"))
            server.range_offsets.append(offset)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(content) - offset))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content[offset:][: server.max_response_bytes])
            if server.stalls:
                self.rfile.read()  # blocks until the client closes the connection

    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        self.send_error(404)

    def log_message(self, *_):
        pass


@contextmanager
def run_file_server(monkeypatch):
    """Yield a running `FileServer` that all of `sources.REMOTES` point to.

    A remote's first URL is `/<name>`, and its fallback is `/second/<name>`.
    """
    with FileServer() as server:
        remotes = {
            key: replace(
                remote,
                url=f"{server.url}/{remote.name}",
                fallback_urls=tuple(
                    f"{server.url}/second/{remote.name}" for _ in remote.fallback_urls
                ),
            )
            for key, remote in sources.REMOTES.items()
        }
        assert "https:" not in repr(remotes)
        monkeypatch.setattr(download, "BACKOFF_SECONDS", 0)
        monkeypatch.setattr(sources, "REMOTES", remotes)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
