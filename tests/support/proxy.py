"""A loopback HTTP proxy that injects faults and records the traffic that it passes."""

import contextlib
import http.client
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Exchange:
    method: str
    path: str
    fault: object
    reply_bytes: int


class Proxy(ThreadingHTTPServer):
    """Set `fault` to a function of (method, path). It returns None to pass the request on, or a fault:

    an HTTP status; "stall" (no reply for `stall_seconds`); "cut" (half of the reply's body);
    or "lost" (the server acts, but its reply never arrives).

    Set `refused_header` to answer 501 to a request with a header whose name starts so.
    Set `upload_rate` to hold each connection's requests to that many bytes a second.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.stall_seconds = 2.0
        self.retry_after = 1
        self.upload_rate = None
        self.refused_header = None
        self.exchanges = []

    def handle_error(self, request, client_address):
        """Clients hang up on faults, which is the point."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.read_body(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if (refused := self.server.refused_header) and any(
            h.lower().startswith(refused) for h in self.headers
        ):
            fault = 501
        status, headers, reply = fault, [("Content-Length", "0")], b""
        if fault == 429:
            headers.append(("Retry-After", str(self.server.retry_after)))
        elif fault == "stall":
            time.sleep(self.server.stall_seconds)
        elif not isinstance(fault, int):
            status, headers, reply = self.ask_upstream(body)
        self.server.exchanges.append(Exchange(self.command, self.path, fault, len(reply)))
        self.close_connection = self.close_connection or isinstance(fault, str)
        if fault in ("stall", "lost") or (fault == "cut" and not reply):
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply[: len(reply) // 2] if fault == "cut" else reply)

    def read_body(self, size):
        began, body = time.monotonic(), self.rfile.read(size)
        if self.server.upload_rate:
            time.sleep(max(0, began + size / self.server.upload_rate - time.monotonic()))
        return body

    def ask_upstream(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
            # The Host header is part of an S3 signature, so it is passed on as it came.
            sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, sent)
            response = upstream.getresponse()
            reply = response.read()
        headers = [
            (k, v) for k, v in response.getheaders() if k.lower() not in ("transfer-encoding", "connection")
        ]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(reply))))
        return response.status, headers, reply

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def running_proxy(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
