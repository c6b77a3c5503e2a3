"""Thousands of exporters on one event loop. They speak HTTP by themselves: real clients would need many cores."""

import asyncio
import time

import msgspec

from stallwatch.client import batch_body
from stallwatch.protocol.batch import BATCH_SECONDS, DELAY_HEADER
from stallwatch.protocol.replies import Reply

from .scale_job import Node

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.json.Decoder(Reply).decode


class Exporter:
    """Like the real one, it keeps the pace that the detector asks for, and sends stacks in its next round."""

    def __init__(self, node: Node, port: int, token: str) -> None:
        self.batches = self.sent_bytes = 0
        self._node, self._port = node, port
        self._head = (
            f"POST /api/v1/batches HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAccept: */*\r\n"
            "Accept-Encoding: gzip, deflate\r\nConnection: keep-alive\r\nUser-Agent: python-httpx/0.28.1\r\n"
            f"Authorization: Bearer {token}\r\nContent-Type: application/msgpack\r\n"
        )

    async def run(self, began_at: float, offset_seconds: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        due, reply = began_at + offset_seconds, Reply()
        try:
            while True:
                await asyncio.sleep(due - time.monotonic())
                taken_at, wanted = time.monotonic(), [request.ring for request in reply.stack_requests]
                batch = self._node.batch(taken_at - began_at, reply.is_compact, wanted)
                body, headers = batch_body(_encode(batch), reply.batch_seconds)
                headers |= {DELAY_HEADER: f"{time.monotonic() - taken_at:.4f}", "Content-Length": str(len(body))}
                lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
                request = f"{self._head}{lines}\r\n".encode() + body
                writer.write(request)
                reply = await _reply(reader)
                self.batches, self.sent_bytes = self.batches + 1, self.sent_bytes + len(request)
                due += BATCH_SECONDS if reply.stack_requests else reply.batch_seconds
                while due < time.monotonic():  # a round in which the last batch was still unanswered is passed over
                    due += BATCH_SECONDS
        finally:
            writer.close()


async def _reply(reader: asyncio.StreamReader) -> Reply:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    if not head.startswith(b"http/1.1 200"):
        raise RuntimeError(f"the detector refused a batch: {body.decode()}")
    return _decode(body)
