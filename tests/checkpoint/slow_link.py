"""A relay on loopback that makes a server seem far away: each request waits, and replies crawl."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

REQUEST_SECONDS, BYTES_PER_SECOND = 0.03, 25e6


@contextmanager
def behind_slow_link(url):
    """Give the URL of a relay to the server at `url`, in a process of its own."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, url.rpartition(":")[2]], **pipes) as process:
        yield process.stdout.readline().strip()


def relay(client, port):
    due = 0.0  # When the link has carried all that it was given.

    def requests():
        nonlocal due
        with suppress(OSError):
            while data := client.recv(2**16):
                time.sleep(REQUEST_SECONDS)
                due = time.monotonic()
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    with client, socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=requests, daemon=True).start()
        buffer = memoryview(bytearray(2**18))
        while count := server.recv_into(buffer):
            due += count / BYTES_PER_SECOND
            time.sleep(max(due - time.monotonic(), 0))
            client.sendall(buffer[:count])
        client.shutdown(socket.SHUT_RDWR)


def accept(listener, port):
    while True:
        threading.Thread(target=relay, args=(listener.accept()[0], port), daemon=True).start()


if __name__ == "__main__":
    listening = socket.create_server(("127.0.0.1", 0), backlog=512)
    threading.Thread(target=accept, args=(listening, int(sys.argv[1])), daemon=True).start()
    print(f"http://127.0.0.1:{listening.getsockname()[1]}", flush=True)
    sys.stdin.read()
