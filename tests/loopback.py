"""Ports and a webhook on loopback."""

import json
import random
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

HOST = "127.0.0.1"


def free_ports(count):
    """Below the range that outgoing connections use, since servers take a while to bind them."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(20000, 32000)  # tests in other processes may have set one seed
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.add(port)
    return list(ports)


@contextmanager
def webhook_of(shell):
    """Gives the messages that the shell's commands send. A path with "broken" in it gets an error."""
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shell.environment["NUDGEFLOW_WEBHOOK_URL"] = f"http://{HOST}:{server.server_port}/secret-path"
        try:
            yield messages
        finally:
            del shell.environment["NUDGEFLOW_WEBHOOK_URL"]
            server.shutdown()
