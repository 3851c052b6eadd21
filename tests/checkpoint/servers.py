"""A web server on loopback that serves byte ranges of a folder, or misbehaves on request."""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        server.requests.append(self.path)
        if server.token != self.headers["Authorization"]:
            return self.send_error(401)
        if not os.path.isfile(path):
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        status = os.stat(path)
        start, end = 0, status.st_size
        wanted = server.fault != "ignores ranges" and re.findall(
            r"\d+", self.headers["Range"] or ""
        )
        if wanted:
            start, end = int(wanted[0]), min(int(wanted[1]) + 1, end)
        is_data = self.command == "GET" and end - start > 2**16
        if is_data and server.fault == "fails":
            return self.send_error(503)
        end -= is_data and server.fault == "sends less"
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", end - start)
        self.send_header("ETag", f'"{status.st_ino}-{status.st_mtime_ns}"')
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{status.st_size}")
        self.end_headers()
        if is_data and server.fault == "hangs up":
            end, self.close_connection = end - 1, True
        if self.command == "GET" and end > start:
            server.sent += end - start
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, end - start)
        return None

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    fault = token = None
    sent = 0

    def handle_error(self, request, address):
        """Clients hang up on replies that they have read enough of."""


@contextmanager
def serving(folder):
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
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
