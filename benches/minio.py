"""A MinIO server on loopback, with made-up keys."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Failure, run, running

KEY, SECRET, REGION, BUCKET = "testkey", "testsecret", "us-east-1", "bench"
CURL = ["curl", "--disable", "--fail", "--silent", "--show-error", "--noproxy", "*"]
CURL += ["--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{KEY}:{SECRET}"]
CURL += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]


def url(port: int, name: str = "") -> str:
    return f"http://127.0.0.1:{port}/{BUCKET}/{name}"


def client_env(port: int) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }


@contextmanager
def serve(program: Path, folder: Path) -> Iterator[int]:
    """Yields the port, once the bucket is there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    folder.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    env |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [str(program), "server", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    log = folder / "log"
    with log.open("w") as output, running(command, env, None, output, subprocess.STDOUT) as server:
        deadline = time.monotonic() + 60
        while True:
            try:
                run([*CURL, "--max-time", "10", "--request", "PUT", url(port)])
                break
            except Failure as refusal:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"MinIO did not start:\n{log.read_text()}") from refusal
                time.sleep(0.2)
        yield port
