"""Serve a folder on loopback like a far object store: slow_server.py FOLDER SECONDS [BYTES_A_SECOND].

Each request waits SECONDS, and each connection sends no faster than BYTES_A_SECOND. It answers plain HTTP,
and as much of S3 (with the first folder as the bucket) as reading takes. It prints its port, and at /counts
it gives what it has served since it was last asked. It is kept this bare so as to take little CPU time from
the client.
"""

import asyncio
import json
import os
import re
import sys
import time
from contextlib import closing, suppress
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

_PIECE_BYTES = 1 << 20


class Server:
    def __init__(self, folder, delay, rate="inf"):
        self.folder, self.delay, self.rate = Path(folder), float(delay), float(rate)
        #: ``trips`` is the longest chain of requests, each made after the one before was answered.
        self.counts = {"bytes": 0, "requests": 0, "trips": 0}

    async def serve(self, reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                request = (await reader.readuntil(b"\r\n\r\n")).decode()
                method, target, _ = request.split(" ", 2)
                if target == "/counts":
                    counts, self.counts = self.counts, dict.fromkeys(self.counts, 0)
                    send(writer, method, json.dumps(counts).encode())
                    continue
                trip = self.counts["trips"] + 1
                await asyncio.sleep(self.delay)
                self.counts["requests"] += 1
                self.counts["trips"] = max(self.counts["trips"], trip)
                url = urlsplit(target)
                path, query = self.folder / unquote(url.path).lstrip("/"), parse_qs(url.query)
                if path.is_file():
                    await self.send_file(writer, method, path, request)
                elif not path.is_dir():
                    send(writer, method, b"", "404 Not Found")
                elif "list-type" in query:
                    send(writer, method, list_keys(path, query))
                else:
                    send(
                        writer, method, "\n".join(f'<a href="{name}">' for name in os.listdir(path)).encode()
                    )

    async def send_file(self, writer, method, path, request):
        status = path.stat()
        span, code = range(status.st_size), "200 OK"
        head = (
            f'ETag: "{status.st_mtime_ns:x}"\r\nLast-Modified: {formatdate(status.st_mtime, usegmt=True)}\r\n'
        )
        if asked := re.search(r"range: bytes=(\d*)-(\d*)", request, re.IGNORECASE):
            first, last = asked.groups()
            span = span[int(first) : int(last) + 1 if last else None] if first else span[-int(last) :]
            code = "206 Partial Content"
            head += f"Content-Range: bytes {span.start}-{span.stop - 1}/{status.st_size}\r\n"
        writer.write(f"HTTP/1.1 {code}\r\n{head}Content-Length: {len(span)}\r\n\r\n".encode())
        began = time.monotonic()
        with open(path, "rb") as file:
            for start in span[::_PIECE_BYTES] if method == "GET" else ():
                size = min(_PIECE_BYTES, span.stop - start)
                await asyncio.sleep(began + (start + size - span.start) / self.rate - time.monotonic())
                if writer.is_closing():
                    return
                self.counts["bytes"] += size
                if size < _PIECE_BYTES // 16:
                    writer.write(os.pread(file.fileno(), size, start))
                else:
                    await asyncio.get_running_loop().sendfile(writer.transport, file, start, size)


def send(writer, method, body, code="200 OK"):
    head = f"HTTP/1.1 {code}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    writer.write(head if method == "HEAD" else head + body)


def list_keys(bucket, query):
    prefix, entries, folders = query.get("prefix", [""])[0], [], set()
    for path in sorted(filter(Path.is_file, bucket.rglob("*"))):
        key = str(path.relative_to(bucket))
        if key.startswith(prefix) and "delimiter" in query and "/" in key[len(prefix) :]:
            folders.add(key[: key.index("/", len(prefix)) + 1])
        elif key.startswith(prefix):
            facts = f"<Size>{path.stat().st_size}</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
            entries.append(
                f'<Contents><Key>{key}</Key>{facts}<ETag>"{path.stat().st_mtime_ns:x}"</ETag></Contents>'
            )
    entries += [f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>" for folder in sorted(folders)]
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>".encode()


async def main(*arguments):
    server = await asyncio.start_server(Server(*arguments).serve, "127.0.0.1", 0, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
