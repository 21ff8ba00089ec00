"""A slow link on loopback: `proxy.py PORT ROUND_TRIP_SECONDS BITS_PER_SECOND` prints its own port.

All connections share the rate, in each direction. Opening one costs a round trip. There is no
loss and no slow start. It works in large blocks and sleeps between them, to leave the cores free.
"""

import queue
import socket
import sys
import threading
import time
from contextlib import suppress

BLOCK = 1 << 17
# Blocks in flight on one connection: 4 MiB at most, like a TCP window.
WINDOW = 32
# How far ahead a sender may book the link, so that a late thread does not leave it idle.
QUEUE_SECONDS = 0.01


class Direction:
    def __init__(self, delay: float, bits_per_second: float) -> None:
        self.delay = delay
        self.bytes_per_second = bits_per_second / 8
        self.free_at = 0.0
        self.lock = threading.Lock()

    def book(self, size: int) -> float:
        """Returns when the last of these bytes will have been sent."""
        with self.lock:
            self.free_at = max(self.free_at, time.monotonic()) + size / self.bytes_per_second
            return self.free_at

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        in_flight: queue.Queue[tuple[float, bytes]] = queue.Queue(WINDOW)
        receiver = threading.Thread(target=deliver, args=(in_flight, source, sink))
        receiver.start()
        with suppress(OSError):
            while block := source.recv(BLOCK):
                sent = self.book(len(block))
                in_flight.put((sent + self.delay, block))
                sleep_until(sent - QUEUE_SECONDS)
        in_flight.put((time.monotonic() + self.delay, b""))
        receiver.join()


def deliver(
    in_flight: "queue.Queue[tuple[float, bytes]]", source: socket.socket, sink: socket.socket
) -> None:
    while True:
        due, block = in_flight.get()
        sleep_until(due)
        if not block:
            break
        try:
            sink.sendall(block)
        except OSError:
            with suppress(OSError):
                source.shutdown(socket.SHUT_RDWR)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def sleep_until(moment: float) -> None:
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)


def serve(client: socket.socket, port: int, up: Direction, down: Direction) -> None:
    time.sleep(up.delay + down.delay)
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = threading.Thread(target=up.carry, args=(client, server))
        requests.start()
        down.carry(server, client)
        requests.join()


def main() -> None:
    port, round_trip, rate = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
    up, down = Direction(round_trip / 2, rate), Direction(round_trip / 2, rate)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            client, _ = listener.accept()
            threading.Thread(target=serve, args=(client, port, up, down)).start()


if __name__ == "__main__":
    main()
