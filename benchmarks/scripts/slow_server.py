"""Serve a flat folder on loopback, with a delay on every request: slow_server.py FOLDER SECONDS.

It prints its port. It is kept this bare so as to take little CPU time from the client.
"""

import asyncio
import sys
from contextlib import closing, suppress
from pathlib import Path


async def main(folder, delay):
    pages = {f"/{path.name}": path.read_bytes() for path in sorted(Path(folder).iterdir())}
    pages["/"] = "\n".join(f'<a href="{name}">{name}</a>' for name in pages).encode()

    async def serve(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                method, path, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
                await asyncio.sleep(float(delay))
                status, body = ("200 OK", pages[path]) if path in pages else ("404 Not Found", b"")
                head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
                writer.write(head if method == "HEAD" else head + body)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=256)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
