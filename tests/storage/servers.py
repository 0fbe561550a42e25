"""A real S3 server on 127.0.0.1, and a proxy before it that can make requests fail."""

import contextlib
import dataclasses
import http.client
import http.server
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.parse

import botocore.session

KEY, SECRET, TOKEN = "dummy-key", "dummy-secret-0123456789", "dummy-session-token-0123456789"
_SERVE = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").disabled = True
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def environment(port):
    """Variables under which no client looks for a real host, a profile or a metadata address."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "NO_PROXY": "127.0.0.1",
    }


@contextlib.contextmanager
def s3_server():
    """Run moto's server in a process of its own, and give its port. It ends with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | environment(9)
    with subprocess.Popen([sys.executable, "-c", _SERVE], env=env, **pipes) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def s3_client(port):
    """Another library's client, straight to the server, to see what is really there."""
    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )


@dataclasses.dataclass
class Request:
    method: str
    path: str
    key: str
    query: dict
    headers: dict
    size: int
    deletes: list

    @property
    def is_listing(self):
        return self.method == "GET" and "list-type" in self.query

    @property
    def completes_upload(self):
        return self.method == "POST" and "uploadId" in self.query


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to the server, unless `fault(request)` says otherwise.

    That returns None, a status or a status and a body to answer with, "drop" to close the
    connection, or "lose" to let the server act and then close the connection. It may also wait, or
    change the request.
    """

    request_queue_size = 64

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.port = server_port, self.server_address[1]
        self.fault = lambda request: None
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # Tests kill clients.
            super().handle_error(request, address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


_CODES = {403: "SignatureDoesNotMatch", 404: "NotFound", 500: "InternalError", 503: "SlowDown"}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        url = urllib.parse.urlsplit(self.path)
        key = urllib.parse.unquote(url.path[1:].partition("/")[2])
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        headers = {name.lower(): value for name, value in self.headers.items()}
        deletes = re.findall("<Key>(.*?)</Key>", body.decode()) if "delete" in query else []
        request = Request(self.command, self.path, key, query, headers, size, deletes)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if f"Credential={KEY}/" not in headers.get("authorization", f"Credential={KEY}/"):
            fault = 403
        if isinstance(fault, int):  # As S3 does, the answer quotes the signed request.
            code = _CODES[fault]
            fault = fault, f"<Error><Code>{code}</Code><Request>{headers}</Request></Error>"
        if isinstance(fault, tuple):
            self.answer(fault[0], [("Content-Length", len(fault[1]))], fault[1].encode())
            return
        if fault != "drop":
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", self.server.target)
            ) as to:
                to.request(self.command, request.path, body, headers)
                response = to.getresponse()
                content = response.read()
        if fault is None:
            passed = {name.title(): value for name, value in response.getheaders()}
            passed = {
                k: v for k, v in passed.items() if k not in ("Connection", "Transfer-Encoding")
            }
            self.answer(
                response.status, ({"Content-Length": len(content)} | passed).items(), content
            )
        else:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_any

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
