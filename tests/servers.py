"""A web server on loopback that can be made to misbehave, and an environment that leads nowhere else."""

import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from h5pack import system
from h5pack.files.remote import retries


def stay_on_this_machine(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "H5PACK_CACHE": os.path.abspath("cache"),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0, 0, 0))


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def run_server(command, port, **variables):
    """Run a program until the block ends. Gives its URL, once it listens on that port of loopback."""
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true", **variables}
    quiet, deadline = subprocess.DEVNULL, time.monotonic() + 120
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
        try:
            while True:
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


class Handler(SimpleHTTPRequestHandler):
    """Serves the working folder. ``server.faults`` lists what goes wrong with the next requests.

    A fault is a status, a status and headers, one of the words below, or a function to call first.
    """

    def log_message(self, *arguments):
        pass

    def send_head(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().send_head()
        fault = server.faults.pop(0) if server.faults else None
        if callable(fault):
            fault = fault()
        if isinstance(fault, int | tuple):
            return self.reply(*(fault if isinstance(fault, tuple) else (fault, {})), b"Ask again\nlater\n")
        with path.open("rb") as file:
            about = os.fstat(file.fileno())
            status, span = 200, range(about.st_size)
            headers = {"ETag": f'"{about.st_mtime_ns}"'} if server.versions else {}
            if asked := server.ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                span = span[int(asked[1]) + (fault == "shifted") : int(asked[2]) + 1 + (fault == "shifted")]
                status, place = (206, f"{span.start}-{span.stop - 1}") if span else (416, "*")
                headers["Content-Range"] = f"bytes {place}/{about.st_size}"
            data = system.read_at(file.fileno(), len(span), span.start)
        server.sent.append(len(data))
        if fault == "stall":
            server.closing.wait()
            return None
        if fault in ("cut", "cut without a length", "short"):
            headers |= {"cut": {"Content-Length": len(data)}, "short": {}}.get(
                fault, {"Content-Length": None}
            )
            data = data[: len(data) // 2]
        self.reply(status, headers, bytes(len(data)) if fault == "zeros" else data)

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.faults:
            return self.reply(*self.server.faults.pop(0), b"")
        Path(self.translate_path(self.path)).write_bytes(data)
        self.reply(200, {}, b"")


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    ranges = versions = True

    def handle_error(self, *arguments):
        """A client that has read enough hangs up."""

    def take_bytes(self):
        """The bytes sent since the last call."""
        sent, self.sent = self.sent, []
        return sum(sent)


@contextmanager
def serve(handler=Handler):
    with Server(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.faults, server.requests, server.sent, server.closing = [], [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
