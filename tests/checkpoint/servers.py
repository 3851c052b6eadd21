"""A web server on loopback that serves byte ranges of a folder, or misbehaves on request."""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, self.translate_path(urlsplit(self.path).path)
        server.requests.append(self.path)
        server.headers.append(self.headers)
        if server.checks_token and server.token != self.headers["Authorization"]:
            return self.send_error(401)
        if answer := server.answer(self):
            return self.reply(*answer)
        if not os.path.isfile(path):
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        status = os.stat(path)
        start, end = 0, status.st_size
        wanted = server.fault != "ignores ranges" and re.findall(
            r"\d+", self.headers["Range"] or ""
        )
        if wanted:
            start, end = int(wanted[0]), min(int(wanted[1]) + 1, end)
            if start >= end:
                return self.reply(416)
        is_data = self.command == "GET" and end - start > 2**16
        fault = server.next_fault() if is_data else None
        if fault == "fails":
            return self.reply(503)
        end -= fault == "sends less"
        if fault == "sends another range":
            start, end = start - 1, end - 1
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", end - start - (fault == "misstates the length"))
        version = "other" if fault == "has another version" else status.st_ino
        self.send_header("ETag", f'"{version}-{status.st_mtime_ns}"')
        if wanted and fault != "names no range":
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{status.st_size}")
        if fault == "compresses":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if fault in ("hangs up", "sends nothing", "stalls"):
            end, self.close_connection = start + (fault != "sends nothing") * 2**16, True
        if self.command == "GET" and end > start:
            server.sent += end - start
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, end - start)
        if fault == "stalls":
            server.stalled.release()
            self.connection.recv(1)  # Until the client hangs up.
        return None

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    """`fault` spoils each long reply, and those in `faults` one each."""

    fault = token = None
    checks_token = True
    sent = 0
    request_queue_size = 64

    def answer(self, request):
        """A test may replace this, and return a status, headers and body to send instead."""

    def next_fault(self):
        return self.faults.pop(0) if self.faults else self.fault

    def handle_error(self, request, address):
        """Clients hang up on replies that they have read enough of."""


@contextmanager
def serving(folder, tls=None):
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.requests, server.headers, server.faults = [], [], []
        server.stalled = threading.Semaphore(0)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def serving_apart(folder):
    """Give the URL of a server in another process, which shares no interpreter with its client."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, folder], **pipes) as process:
        yield process.stdout.readline().strip()


if __name__ == "__main__":
    with serving(sys.argv[1]) as started:
        print(started.url, flush=True)
        sys.stdin.read()
