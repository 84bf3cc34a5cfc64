"""A server on loopback that misbehaves: proxy.py PORT MODE [ARGUMENT...].

stall          answers nothing
close          hangs up
say TEXT       answers everything with this
lag MS TEXT    the same, so long later
flood TEXT     answers with this, and then never stops
drip TEXT      the same, a byte at a time
delay PORT MS  passes everything on to another port, so long later; and prints a line for each round
               trip that a client has waited for
"""

import asyncio
import codecs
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


async def delay(reader: Reader, writer: Writer, port: str, milliseconds: str) -> None:
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(port))
    one_way, is_answered = int(milliseconds) / 2000, True

    async def carry(source: Reader, sink: Writer) -> None:
        nonlocal is_answered
        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            nonlocal is_answered
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                is_answered |= sink is writer
                sink.write(item[1])
            sink.close()

        delivery = asyncio.create_task(deliver())
        while chunk := await source.read(1 << 20):
            if source is reader and is_answered:
                is_answered = False
                print("round trip", flush=True)
            queue.put_nowait((time.monotonic() + one_way, chunk))
        queue.put_nowait((0, b""))
        await delivery

    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


async def main(port: str, mode: str, *arguments: str) -> None:
    async def serve(reader: Reader, writer: Writer) -> None:
        try:
            if mode == "delay":
                await delay(reader, writer, *arguments)
            elif mode == "lag":
                await lag(reader, writer, *arguments)
            else:
                await misbehave(reader, writer, mode, *arguments)
        except ConnectionError:
            pass
        writer.close()

    await (await asyncio.start_server(serve, "127.0.0.1", int(port))).serve_forever()


asyncio.run(main(*sys.argv[1:]))
