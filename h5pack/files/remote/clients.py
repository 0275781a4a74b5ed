"""The requests that h5pack makes of a server: describe, list, read and upload.

fsspec holds the connections, credentials and settings. Its own reads do not tell the status or the version
of what they return, so HTTP and S3 are asked through the sessions that it has opened.
"""

from __future__ import annotations

import copy
import hashlib
import os
import re
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import numpy as np

from h5pack.errors import DataError, UsageError
from h5pack.files.remote.retries import BadStatus, Changed, ShortRead, with_retries
from h5pack.files.urls import Access
from h5pack.units import KIB, MIB

T = TypeVar("T")

#: How long an answer to a request for a range may stall. Other answers may have to be computed first.
STALL_SECONDS = 15.0
_PATIENCE_SECONDS = 60.0
# As many as aiohttp keeps.
_POOL_SIZE = 100
# S3 accepts a signature for 15 minutes.
_SIGNATURE_SECONDS = 60.0
# An upload to S3 has at most 10,000 parts.
_PART_BYTES, _MOST_PARTS, _MOST_PARTS_AT_ONCE = 8 * MIB, 10_000, 16

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "Last-Modified", "LastModified", "mtime", "updated")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_SYSTEMS: dict[tuple[object, ...], Any] = {}
#: Is called with an S3 client's session and each request that it is about to send.
_BEFORE_SENDING: ContextVar[Callable[[Any, Any], None] | None] = ContextVar("before_sending", default=None)


class File(NamedTuple):
    """A remote file. ``version`` changes with its content. That and ``size`` are -1 where unknown."""

    path: str
    size: int
    version: int

    @classmethod
    def of(cls, path: str, size: int | None, details: Mapping[str, Any]) -> File:
        key = next((key for key in _VERSION_KEYS if details.get(key)), None)
        version = -1
        if key is not None:
            mark = str(details[key])
            # Some servers leave the quotes off in listings.
            if key.lower() == "etag" and not mark.endswith('"'):
                mark = f'"{mark}"'
            version = int.from_bytes(hashlib.sha256(mark.encode(errors="replace")).digest()[:7], "big")
        return cls(path, -1 if size is None else int(size), version)

    def confirm(self, seen: File | None) -> None:
        """Raise `Changed` unless an answer is about this same version, as far as both tell."""
        if seen is None or any(a != b and -1 not in (a, b) for a, b in zip(self[1:], seen[1:], strict=True)):
            raise Changed(path=self.path)


def connect(path: str, access: Access, loop: object = None) -> Client:
    """The client for the server of this path. It serves all threads, but only this process.

    Its requests run in fsspec's event loop, unless another is given.
    """
    kind = _Web if access.is_http else _S3 if access.scheme in ("s3", "s3a") else Client
    return kind(path, access, loop)


class Client:
    """Any back end of fsspec. Requests are retried, and fail with a `DataError` that shows no secret."""

    def __init__(self, path: str, access: Access, loop: object) -> None:
        self.access = access
        settings = [] if access.is_http else [item for item in os.environ.items() if item[0][:4] == "AWS_"]
        key = (os.getpid(), loop, access.scheme, access.login, path.split("/")[2], *settings)
        self._system = _SYSTEMS.get(key) or _SYSTEMS.setdefault(key, self._new_system(path, loop))

    def _new_system(self, path: str, loop: object = None, **changes: Any) -> Any:
        scheme = self.access.scheme
        try:
            import fsspec

            if scheme not in (*fsspec.available_protocols(), *fsspec.registry):
                raise UsageError(f"{path}: fsspec knows no such kind of URL; try s3://, gs:// or https://")
            kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            package = "'fsspec[http]'" if self.access.is_http else _PACKAGES.get(scheme)
            advice = f"pip install {package}" if package else f"fsspec and its back end ({error})"
            raise DataError(
                f"{scheme}:// needs a package that is not installed: {advice}", path=path
            ) from None
        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        options |= {"loop": loop} if loop and kind.async_impl else {}
        try:
            if type(self) is Client:  # its URL may hold options, such as a host
                return fsspec.core.url_to_fs(self._url(path), **options)[0]
            settings = _overlay(_overlay(self._defaults(), changes), fsspec.config.apply_config(kind, {}))
            return kind(**_overlay(settings, self._demands()) | options)
        except Exception as error:
            problem = self.access.scrub(f"cannot connect: {error}")
        raise DataError(problem, path=path)

    def _defaults(self) -> dict[str, Any]:
        """Options of the file system that fsspec's own settings override."""
        return {}

    def _demands(self) -> dict[str, Any]:
        """Options that override fsspec's own settings."""
        return {}

    def _url(self, path: str) -> str:
        return self.access.url(path)

    def retry(self, path: str, request: Callable[[], T]) -> T:
        return with_retries(request, path, self.access)

    def _run(self, coroutine: Callable[..., Any], *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self._system.loop, coroutine, *arguments)

    def probe(self, path: str) -> tuple[File | None, bool]:
        """The file, or None for a folder, and whether ranges of it can be read."""
        details = self.retry(path, partial(self._system.info, self._url(path)))
        if details["type"] == "directory":
            return None, False
        return File.of(path, details.get("size"), details), details.get("size") is not None

    def describe(self, path: str) -> File | None:
        return self.probe(path)[0]

    def files_under(self, root: str, lead: str) -> Iterator[File]:
        """All files below ``root``, by their paths from it. Only those starting with ``lead`` are needed."""
        from fsspec.core import strip_protocol

        base = strip_protocol(self._url(root)).rstrip("/") + "/"
        found = self.retry(root, partial(self._system.find, self._url(root), detail=True))
        for key, details in found.items():
            if key.startswith(base) and details["type"] == "file" and not key.endswith("/"):
                yield File.of(key[len(base) :], details.get("size"), details)

    def read(self, file: File) -> bytes:
        """A whole file, from one answer."""

        def request() -> bytes:
            data = self._get(file.path)
            if file.size not in (-1, len(data)):
                raise ShortRead(len(data), file.size)
            return data

        return self.retry(file.path, request)

    def read_range(self, file: File, span: range, buffer: memoryview | None = None) -> memoryview:
        """A range that is sure to be of this version of the file, at the start of ``buffer`` if given."""
        out = np.empty(len(span), np.uint8).data if buffer is None else buffer[: len(span)]
        self.retry(file.path, partial(self._get_range, file, span, out))
        return out

    def _get(self, path: str) -> bytes:
        return bytes(self._system.cat_file(self._url(path)))

    def _get_range(self, file: File, span: range, out: memoryview) -> None:
        data = self._system.cat_file(self._url(file.path), start=span.start, end=span.stop)
        file.confirm(self.describe(file.path))  # afterwards, so that it vouches for what was read
        if len(data) != len(out):
            raise ShortRead(len(data), len(out))
        out[:] = data

    def stream(self, path: str) -> Generator[bytes, None, None]:
        """A file in pieces, from one request. The caller retries it."""
        with self._system.open(self._url(path)) as file:
            yield from iter(partial(file.read, MIB), b"")

    def upload(self, local_path: str, path: str, memory_bytes: int) -> None:
        self.retry(path, partial(self._system.put_file, local_path, self._url(path)))


class _Web(Client):
    """A web server. It has no listings but its index pages."""

    def _defaults(self) -> dict[str, Any]:
        return {"client_kwargs": {"timeout": _timeout(_PATIENCE_SECONDS), "read_bufsize": MIB}}

    def _demands(self) -> dict[str, Any]:
        # Bytes are wanted as the server has them, and a redirect to a signed URL as it is spelled.
        client = {"auto_decompress": False, "requote_redirect_url": False}
        return {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}, "encoded": True}

    async def _ask(self, method: str, path: str, expected: tuple[int, ...], **options: Any) -> Any:
        """A response whose body is yet to be read."""
        session, url = await self._system.set_session(), self._system.encode_url(self._url(path))
        response = await session.request(method, url, **_overlay(self._system.kwargs, options))
        if response.status not in expected:
            response.release()
            raise BadStatus(response.status, response.headers)
        return response

    def probe(self, path: str) -> tuple[File | None, bool]:
        """Asks for one byte. HEAD may be refused or give a false length, and does not prove ranges."""

        async def request() -> tuple[File | None, bool]:
            async with await self._ask(
                "GET", path, (200, 206, 416), headers={"Range": "bytes=0-0"}
            ) as answer:
                if answer.content_length is not None and answer.content_length <= 64 * KIB:
                    await answer.read()  # which keeps the connection
                file = _file_in(path, answer)
                return None if _is_index(answer) else file, answer.status == 206 and file.size > 0

        found: tuple[File | None, bool] = self.retry(path, partial(self._run, request))
        return found

    def _get(self, path: str) -> bytes:
        async def request() -> Any:
            async with await self._ask("GET", path, (200,)) as answer:
                return await answer.read()

        return bytes(self._run(request))

    def _get_range(self, file: File, span: range, out: memoryview) -> None:
        async def request() -> None:
            options = {"headers": {"Range": _range(span)}, "timeout": _timeout(STALL_SECONDS)}
            async with await self._ask("GET", file.path, (200, 206, 416), **options) as answer:
                await _receive_range(answer, file, span, out)

        self._run(request)

    def stream(self, path: str) -> Generator[bytes, None, None]:
        answer = self._run(self._ask, "GET", path, (200,))
        try:
            yield from iter(partial(self._run, answer.content.read, MIB), b"")
        finally:
            self._system.loop.call_soon_threadsafe(answer.close)

    def upload(self, local_path: str, path: str, memory_bytes: int) -> None:
        async def request() -> None:
            # A redirect would be followed with GET, and its answer pass for that of the upload.
            # A URL may be signed for a request without a Content-Type.
            options: dict[str, Any] = {"allow_redirects": False, "skip_auto_headers": ["Content-Type"]}
            with open(local_path, "rb") as file:
                (await self._ask("PUT", path, (200, 201, 204), data=file, **options)).release()

        self.retry(path, partial(self._run, request))


class _S3(Client):
    """S3 and servers like it.

    botocore takes 2 ms to build and sign a request, which would hold a reader to 500 ranges a second. So the
    range is left out of the signature, as in a presigned URL, and the request is sent again for other ranges.
    """

    #: The file, the session and the request that fetched from it, and when that was signed.
    _signed: tuple[File | None, Any, Any, float] = None, None, None, 0.0

    def _new_system(self, path: str, loop: object = None, **changes: Any) -> Any:
        system = super()._new_system(path, loop, **changes)
        system.retries = 1  # s3fs's own attempts would multiply with the others
        return system

    def _defaults(self) -> dict[str, Any]:
        config = {"max_pool_connections": _POOL_SIZE, "read_timeout": STALL_SECONDS}
        return {"config_kwargs": config | {"retries": {"total_max_attempts": 1}}}

    def _demands(self) -> dict[str, Any]:
        key, _, secret = map(unquote, self.access.login.partition(":"))
        options = {"version_aware": True, "config_kwargs": {"http_session_cls": _watched_session()}}
        return options | ({"key": key, "secret": secret} if secret else {})

    def _url(self, path: str) -> str:
        return path.removesuffix(self.access.choice) + self.access.query

    def files_under(self, root: str, lead: str) -> Iterator[File]:
        """Page by page. s3fs would hold every page, and begin again when one fails."""
        bucket, _, prefix = root.partition("://")[2].partition("/")
        query = {"Bucket": bucket, "Prefix": prefix + lead, **self._system.req_kw}
        while True:
            page = self.retry(root, partial(self._system.call_s3, "list_objects_v2", **query))
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):  # consoles make such keys to show empty folders
                    yield File.of(entry["Key"][len(prefix) :], entry["Size"], entry)
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _ask(self, path: str) -> Any:
        """An answer whose body is yet to be read."""
        bucket, key, version = self._system.split_path(self._url(path))
        query = {"VersionId": version} if version else {}
        try:
            return self._system.call_s3("get_object", Bucket=bucket, Key=key, **query, **self._system.req_kw)
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange":
                raise Changed(path=path) from None
            raise

    def _get(self, path: str) -> bytes:
        async def receive(answer: Any) -> Any:
            with closing(answer["Body"]) as body:
                return await body.read()

        return bytes(self._run(receive, self._ask(path)))

    def _get_range(self, file: File, span: range, out: memoryview) -> None:
        if not self._run(self._send_signed, file, span, out):
            self._sign_and_send(file, span, out)

    async def _send_signed(self, file: File, span: range, out: memoryview) -> bool:
        """Send the last request again, for this range. False unless the answer is the range."""
        signed_file, session, signed, when = self._signed
        if signed_file != file or time.monotonic() > when + _SIGNATURE_SECONDS:
            return False
        request = copy.copy(signed)
        request.headers = {**signed.headers, "Range": _range(span)}
        async with (await session.send(request)).raw as answer:
            if answer.status in (429, 503):
                raise BadStatus(answer.status, answer.headers)
            if answer.status == 206:
                await _receive_range(answer, file, span, out)
            return bool(answer.status == 206)

    def _sign_and_send(self, file: File, span: range, out: memoryview) -> None:
        """The usual way, which renews credentials, follows redirects and explains errors."""
        sent = []

        def add_range(session: Any, request: Any) -> None:
            if request.method == "GET":
                request.headers["Range"] = _range(span)
                sent.append((session, request))

        async def receive(answer: Any) -> None:
            with closing(answer["Body"]) as body:
                file.confirm(File.of(file.path, _whole_size(answer.get("ContentRange", "")), answer))
                await _receive(partial(body.read, MIB), out)

        context = copy_context()  # which the request takes along into the event loop
        context.run(_BEFORE_SENDING.set, add_range)
        self._run(receive, context.run(self._ask, file.path))
        self._signed = file, *sent[-1], time.monotonic()

    def upload(self, local_path: str, path: str, memory_bytes: int) -> None:
        """In parts, each retried alone. s3fs would hold 500 MiB of them, and leave them behind on Ctrl-C."""
        system = self._new_system(path, config_kwargs={"read_timeout": _PATIENCE_SECONDS})
        bucket, key, _ = system.split_path(path)
        size = os.path.getsize(local_path)
        part_bytes = max(_PART_BYTES, -(-size // _MOST_PARTS))

        def call(method: str, **arguments: Any) -> Any:
            return self.retry(path, partial(system.call_s3, method, Bucket=bucket, Key=key, **arguments))

        def read(number: int) -> bytes:
            with open(local_path, "rb") as file:
                file.seek((number - 1) * part_bytes)
                return file.read(part_bytes)

        def send(number: int) -> dict[str, Any]:
            answer = call("upload_part", UploadId=upload, PartNumber=number, Body=read(number))
            return {"PartNumber": number, "ETag": answer["ETag"]}

        if size <= part_bytes:
            call("put_object", Body=read(1))
            return
        upload = call("create_multipart_upload")["UploadId"]
        try:
            # On its way out, a part is copied twice.
            with ThreadPoolExecutor(
                min(memory_bytes // (3 * part_bytes) or 1, _MOST_PARTS_AT_ONCE)
            ) as threads:
                parts = list(threads.map(send, range(1, -(-size // part_bytes) + 1)))
            call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(DataError):
                call("abort_multipart_upload", UploadId=upload)  # or S3 keeps the parts, and bills for them
            raise


@cache
def _watched_session() -> type:
    """The class through which aiobotocore sends its signed requests."""
    from aiobotocore.httpsession import AIOHTTPSession

    class Session(AIOHTTPSession):  # type: ignore[misc]
        async def send(self, request: Any) -> Any:
            if watch := _BEFORE_SENDING.get():
                watch(self, request)
            return await super().send(request)

    return Session


def _is_index(answer: Any) -> bool:
    """Whether a web server's answer is the page of a folder. Some end the URLs of files in a slash too."""
    kind = answer.headers.get("Content-Type", "html")
    is_download = answer.url.query_string or "Content-Disposition" in answer.headers
    may_list = "html" in kind or (("json" in kind or "xml" in kind) and not is_download)
    return bool(answer.url.path.endswith("/") and may_list)


async def _receive_range(answer: Any, file: File, span: range, out: memoryview) -> None:
    """Copy the body of an aiohttp response, if it is that range of that version of the file."""
    file.confirm(_file_in(file.path, answer))
    found = _CONTENT_RANGE.match(answer.headers.get("Content-Range", ""))
    if len(span) < file.size and not (found and found[1] == str(span.start)):
        raise OSError("the server sent other bytes than the range that was asked for")

    async def read() -> Any:
        """Bytes as they came from the socket. aiohttp's other reads join them, which is one more copy."""
        while True:
            piece, ends_http_chunk = await answer.content.readchunk()
            if piece or not ends_http_chunk or answer.content.at_eof():
                return piece

    await _receive(read, out)


async def _receive(read: Callable[[], Awaitable[bytes]], out: memoryview) -> None:
    """Copy a body as it arrives. Reading it whole would take fresh memory for it twice, which is slow."""
    received = 0
    while piece := await read():
        received += len(piece)
        if received > len(out):
            break
        out[received - len(piece) : received] = piece
    if received != len(out):
        raise ShortRead(received, len(out))


def _overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of options. Where both have a dict of one name, so are its entries joined."""
    both = [name for name in under if isinstance(under[name], dict) and isinstance(over.get(name), dict)]
    return {**under, **over, **{name: under[name] | over[name] for name in both}}


def _timeout(stall_seconds: float) -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=stall_seconds)


def _range(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def _whole_size(content_range: str) -> int | None:
    found = _CONTENT_RANGE.match(content_range)
    return int(found[2]) if found else None


def _file_in(path: str, answer: Any) -> File:
    """What a web server's answer says of the whole file. 416 says that it ends before the range asked for."""
    size = _whole_size(answer.headers.get("Content-Range", ""))
    return File.of(path, {200: answer.content_length, 416: 0}.get(answer.status, size), answer.headers)
