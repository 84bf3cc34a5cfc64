"""Mocks of the HTTP stores, for what no real server here does: store_mocks.py PORT FOLDER MODE...

Each value is a file in FOLDER. The mock prints a line for each request.

bazel BYTES       Follows bazel-remote's HTTP server, where BYTES is its max_blob_size. It checks a
                  blob's hash, and hides an ActionResult that names a blob which is not there.
s3 [FAULT...]     Follows AWS's documentation of S3, but checks no signature. Each FAULT is
                  METHOD:TIMES:STATUS:CODE[:HEADER=VALUE], and answers that method so many times.
                  The METHOD "CONDITIONAL" is a PUT with a condition. The STATUS 0 hangs up.
"""

import hashlib
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, FOLDER, MODE, *ARGUMENTS = sys.argv[1:]
EMPTY_HASH = hashlib.sha256().hexdigest()
OUTPUT_FILES, DIGEST, HASH = 2, 2, 1
Response = tuple[int, bytes, dict[str, str]]

lock = threading.Lock()
faults = [fault.split(":", 4) for fault in ARGUMENTS]


def fields(message: bytes, wanted: int) -> Iterator[bytes]:
    """Yields the values of one field of a protobuf message that has only integers and bytes."""
    stream = iter(message)

    def varint(byte: int) -> int:
        return byte if byte < 128 else byte - 128 + 128 * varint(next(stream))

    for byte in stream:
        tag, number = varint(byte), varint(next(stream))
        value = bytes(next(stream) for _ in range(number if tag % 8 == 2 else 0))
        if tag // 8 == wanted:
            yield value


def named_blobs(result: bytes) -> set[str]:
    files = fields(result, OUTPUT_FILES)
    return {next(fields(next(fields(file, DIGEST)), HASH)).decode() for file in files}


def as_bazel(method: str, path: Path, body: bytes) -> Response:
    is_blob = path.parent.name == "cas"
    if method == "PUT":
        if is_blob and hashlib.sha256(body).hexdigest() != path.name:
            return 500, b"", {}
        path.write_bytes(body)
        return 200, b"", {}
    value = path.read_bytes() if path.exists() else b""
    needed = set() if is_blob else named_blobs(value) - {EMPTY_HASH}
    is_whole = all(Path(FOLDER, "cas", name).exists() for name in needed)
    return (200, value, {}) if value and is_whole else (404, b"", {})


def etag(value: bytes) -> str:
    return f'"{hashlib.md5(value).hexdigest()}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def error(self, status: int, code: str, headers: dict[str, str]) -> Response:
        """S3 quotes the request in some of its errors."""
        page = f"<Error><Code>{code}</Code><Request>{self.headers}</Request></Error>"
        return status, page.encode(), headers

    def as_s3(self, path: Path, body: bytes) -> Response:
        is_conditional = "If-Match" in self.headers or "If-None-Match" in self.headers
        for fault in faults:
            method, times, status, code, *headers = fault
            is_meant = is_conditional if method == "CONDITIONAL" else method == self.command
            if is_meant and int(times) > 0:
                fault[1] = str(int(times) - 1)
                self.close_connection = status == "0"
                return self.error(int(status), code, dict(each.split("=") for each in headers))
        value = path.read_bytes() if path.exists() else None
        if value is None and (self.command != "PUT" or "If-Match" in self.headers):
            return self.error(404, "NoSuchKey", {})
        if value is not None and self.command != "PUT":
            return 200, value, {"ETag": etag(value)}
        if value is not None:
            is_same = self.headers.get("If-Match", etag(value)) == etag(value)
            if "If-None-Match" in self.headers or not is_same:
                return self.error(412, "PreconditionFailed", {})
        path.write_bytes(body)
        return 200, b"", {"ETag": etag(body)}

    def serve(self) -> None:
        path = Path(FOLDER, *self.path.split("/")[-2:])
        size = int(self.headers.get("Content-Length", 0))
        response: Response = (400, b"", {"Connection": "close"})
        if MODE == "s3" or size <= int(ARGUMENTS[0]):
            body = self.rfile.read(size)
            with lock:
                is_s3 = MODE == "s3"
                response = self.as_s3(path, body) if is_s3 else as_bazel(self.command, path, body)
        status, content, headers = response
        scope = self.headers.get("Authorization", "").partition(",")[0]
        sys.stdout.write(f"{self.command} {self.path} {status} {scope}\n")
        sys.stdout.flush()
        if status == 0:
            return
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = serve


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


for kind in ("ac", "cas"):
    Path(FOLDER, kind).mkdir(parents=True, exist_ok=True)
Server(("127.0.0.1", int(PORT)), Handler).serve_forever()
