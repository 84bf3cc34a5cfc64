"""A server on loopback that misbehaves: proxy.py PORT MODE [ARGUMENT...].

stall          answers nothing
close          hangs up
say TEXT       answers everything with this
lag MS TEXT    the same, so long later
flood TEXT     answers with this, and then never stops
drip TEXT      the same, a byte at a time
sni CERT KEY   speaks TLS, prints the name that each client asks for, and hangs up
delay PORT MS  passes everything on to another port, so long later; and prints a line for each round
               trip that a client has waited for. Further pairs of ports to listen on and pass on to
               may follow. Round trips that overlap, on any connections, count as one.
"""

import asyncio
import codecs
import ssl
import sys
import time

Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter


async def misbehave(reader: Reader, writer: Writer, mode: str, text: str = "") -> None:
    answer = codecs.decode(text, "unicode_escape").encode("latin-1")
    while mode != "close" and await reader.read(1 << 16):
        writer.write(answer)
        while mode in ("flood", "drip"):
            writer.write(b"x" * (1 << 16 if mode == "flood" else 1))
            await writer.drain()
            await asyncio.sleep(0 if mode == "flood" else 0.02)


async def lag(reader: Reader, writer: Writer, milliseconds: str, text: str) -> None:
    while await reader.read(1 << 16):
        await asyncio.sleep(int(milliseconds) / 1000)
        writer.write(text.encode())


class RoundTrips:
    """Counts the longest chain of requests in which each was sent after a reply to the last."""

    def __init__(self) -> None:
        self.started = 0
        self.answered = 0

    def start(self) -> int:
        if self.started == self.answered:
            self.started += 1
            print("round trip", flush=True)
        return self.started


round_trips = RoundTrips()


async def delay(reader: Reader, writer: Writer, port: str, milliseconds: str) -> None:
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(port))
    one_way, round_trip = int(milliseconds) / 2000, 0

    async def carry(source: Reader, sink: Writer) -> None:
        nonlocal round_trip
        queue: asyncio.Queue[tuple[float, bytes, int]] = asyncio.Queue()

        async def deliver() -> None:
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                if sink is writer:
                    round_trips.answered = max(round_trips.answered, item[2])
                sink.write(item[1])
            sink.close()

        delivery = asyncio.create_task(deliver())
        while chunk := await source.read(1 << 20):
            if source is reader:
                round_trip = round_trips.start()
            queue.put_nowait((time.monotonic() + one_way, chunk, round_trip))
        queue.put_nowait((0, b"", 0))
        await delivery

    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


def telling_names(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    context.sni_callback = lambda _socket, name, _context: print(name, flush=True)
    return context


async def listen(port: str, mode: str, *arguments: str) -> None:
    async def serve(reader: Reader, writer: Writer) -> None:
        try:
            if mode == "delay":
                await delay(reader, writer, *arguments)
            elif mode == "lag":
                await lag(reader, writer, *arguments)
            elif mode != "sni":
                await misbehave(reader, writer, mode, *arguments)
        except ConnectionError:
            pass
        writer.close()

    context = telling_names(*arguments) if mode == "sni" else None
    server = await asyncio.start_server(serve, "127.0.0.1", int(port), ssl=context, backlog=1024)
    await server.serve_forever()


async def main(port: str, mode: str, *arguments: str) -> None:
    others = zip(arguments[2::2], arguments[3::2], strict=True)
    await asyncio.gather(
        *(listen(near, mode, far, arguments[1]) for near, far in others),
        listen(port, mode, *arguments[:2]),
    )


asyncio.run(main(*sys.argv[1:]))
