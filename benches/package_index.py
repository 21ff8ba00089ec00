"""A package index on loopback, which serves the files of one folder as the public indexes do."""

import hashlib
import re
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from checks import BLOCK

METADATA = ".metadata"


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()


def project_of(wheel: Path) -> str:
    return re.sub(r"[_.]+", "-", wheel.name.split("-")[0]).lower()


def metadata_of(wheel: Path) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        names = (it for it in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", it))
        return archive.read(next(names))


class Index(ThreadingHTTPServer):
    """`/simple/` lists the wheels. Any other path is the file of that name, as in a channel."""

    request_queue_size = 128

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {file.name: file for file in folder.iterdir()}
        # The size of each package that was downloaded.
        self.sent: list[int] = []
        self.pages: dict[str, bytes] = {}
        for wheel in folder.glob("*.whl"):
            path, page = f"/files/{wheel.name}", f"/simple/{project_of(wheel)}/"
            link = f'<a href="{path}#sha256={sha256(wheel)}" data-core-metadata="true">'
            self.pages[page] = self.pages.get(page, b"") + f"{link}{wheel.name}</a>\n".encode()
            self.pages[path + METADATA] = metadata_of(wheel)


class Handler(BaseHTTPRequestHandler):
    server: Index
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def begin(self, status: int, length: int) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("Content-Type", "text/html")
        self.send_header("Cache-Control", "max-age=600, public")
        self.end_headers()

    def do_GET(self) -> None:
        if page := self.server.pages.get(self.path):
            self.begin(200, len(page))
            self.wfile.write(page)
        elif file := self.server.files.get(self.path.rpartition("/")[2]):
            size = file.stat().st_size
            self.server.sent.append(size)
            self.begin(200, size)
            with file.open("rb") as stream:
                self.connection.sendfile(stream)
        else:
            self.begin(404, 0)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


@contextmanager
def serve(folder: Path) -> Iterator[Index]:
    with Index(folder) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        try:
            yield index
        finally:
            index.shutdown()
