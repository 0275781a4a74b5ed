"""URLs apart from their secrets, and requests that are retried and whose errors are safe to show."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from h5pack.errors import DataError, H5packError, UsageError
from h5pack.files.fetching import CONNECTIONS

T = TypeVar("T")

#: The waits before the second and later attempts of a request.
RETRY_SECONDS = (0.1, 0.4, 1.6)

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_ANY_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s'\"<>]+")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_CONNECTING = threading.Lock()
_SYSTEMS: dict[tuple[object, ...], Any] = {}


class Missing(DataError):
    """The server says that there is no such file."""


class ShortRead(Exception):
    def __init__(self, received: int, expected: int) -> None:
        super().__init__(f"got {received:,} bytes of {expected:,}, so it was cut short or has changed")


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def redact(url: str) -> str:
    """The URL without user, password, query and fragment. Anything but a URL is returned as it is."""
    return split_url(url)[0] if is_url(url) else url


def split_url(url: str) -> tuple[str, Access]:
    """The part of a URL that may be shown, and the rest."""
    scheme, _, rest = url.partition("://")
    scheme, query = scheme.lower(), ""
    # Outside HTTP a question mark is a wildcard, unless parameters follow it.
    if mark := re.search(r"[?#]" if scheme in ("http", "https") else r"\?(?=[^/?]*=)", rest):
        rest, query = rest[: mark.start()], rest[mark.start() :].partition("#")[0]
    # A secret key may hold a slash, which is then not the start of the path; a port is.
    login = re.match(r"([^/]*|[^/:@\[]*:(?!\d*/)[^@]*)@", rest)
    if login and scheme in ("az", "abfs", "abfss") and ":" not in login[1]:
        login = None  # container@account
    path = f"{scheme}://{rest[login.end() if login else 0 :]}"
    return path, Access(scheme, login[1] if login else "", query)


@dataclass(frozen=True)
class Access:
    """What it takes to reach a path, and must never be shown or stored."""

    scheme: str
    login: str = field(repr=False)
    query: str = field(repr=False)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def is_s3(self) -> bool:
        return self.scheme in ("s3", "s3a")

    @property
    def single_request(self) -> dict[str, int]:
        """Options for ``cat_file``, without which s3fs may first ask for the size."""
        return {"start": 0} if self.is_s3 else {}

    def connect(self, path: str) -> Any:
        """The fsspec file system, shared by all threads of the process."""
        host = path.split("/")[2]
        settings = [item for item in os.environ.items() if item[0].startswith("AWS_")] * (not self.is_http)
        key = (os.getpid(), self.scheme, self.login, host, *settings)
        with _CONNECTING:
            if key not in _SYSTEMS:
                _SYSTEMS[key] = self._new_system(path)
            return _SYSTEMS[key]

    def _new_system(self, path: str) -> Any:
        try:
            import fsspec

            if self.scheme not in fsspec.available_protocols():
                raise UsageError(f"{path}: fsspec knows no such kind of URL; try s3://, gs:// or https://")
            kind = fsspec.get_filesystem_class(self.scheme)
        except ImportError as error:
            package = "'fsspec[http]'" if self.is_http else _PACKAGES.get(self.scheme)
            advice = f"pip install {package}" if package else f"fsspec and its back end ({error})"
            problem = f"{self.scheme}:// needs a package that is not installed: {advice}"
            raise DataError(problem, path=path) from None
        options = {**kind._get_kwargs_from_urls(self._url(path)), **self._options()}
        try:
            return kind(skip_instance_cache=True, use_listings_cache=False, **options)
        except Exception as error:
            problem = self._scrub(f"cannot connect: {error}")
        raise DataError(problem, path=path)

    def _options(self) -> dict[str, Any]:
        from urllib.parse import unquote

        if self.is_http:
            import aiohttp

            # The default limits a whole download to five minutes. Bytes are wanted as the server has them.
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
            client = {"timeout": timeout, "auto_decompress": False}
            return {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}, "encoded": True}
        if self.is_s3:
            key, _, secret = map(unquote, self.login.partition(":"))
            # One layer of retries is enough: botocore's own would multiply with those of s3fs and ours.
            config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
            return {"config_kwargs": config, **({"key": key, "secret": secret} if secret else {})}
        return {}

    def _url(self, path: str) -> str:
        if self.is_http:
            from urllib.parse import quote

            # Only what cannot be sent is escaped: respelling an escape would break a signature.
            head, slash, tail = path.partition("://")[2].partition("/")
            login = quote(self.login, safe="%:") + "@" if self.login else ""
            return f"{self.scheme}://{login}{head}{slash}" + quote(
                tail + self.query, safe="%/:=&?~+!$,;'@()*[]"
            )
        if self.login and not self.is_s3:
            path = path.replace("://", f"://{self.login}@", 1)
        return path + self.query

    def call(self, path: str, request: Callable[[Any, str], T]) -> T:
        """``request(file_system, url)``, tried again after faults that may pass."""
        system, url = self.connect(path), self._url(path)
        for attempt, wait in enumerate((*RETRY_SECONDS, None), 1):
            try:
                return request(system, url)
            except (H5packError, MemoryError):
                raise
            except Exception as error:
                kind, problem, passing = _diagnose(error)
            if not passing:
                break
            if wait is None:
                problem += f" (tried {attempt} times)"
            else:
                time.sleep(wait)
        # Raised out here, so that the back end's exception, which quotes the URL, is not chained to it.
        raise kind(self._scrub(problem), path=path)

    def _scrub(self, text: str) -> str:
        from urllib.parse import unquote

        text = _ANY_URL.sub(lambda match: redact(match[0]), text)
        values = [pair.partition("=")[2] for pair in self.query.split("&")]
        secrets = [self.query, self.login, *self.login.split(":"), *values]
        secrets += [os.environ.get(name, "") for name in _SECRET_VARIABLES]
        for secret in secrets:
            if len(secret) > 3:
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _diagnose(error: Exception) -> tuple[type[DataError], str, bool]:
    """The error to raise, its words, and whether another attempt may succeed."""
    causes = list(_causes(error))
    root = causes[-1]
    # fsspec reports every HTTP failure, a refused connection included, as a file that is not found.
    statuses = (getattr(cause, "status", None) for cause in causes)
    status = next((status for status in statuses if isinstance(status, int)), 0)
    unreachable = any(type(cause).__module__.startswith(("aiohttp", "asyncio")) for cause in causes)
    unreachable |= any(isinstance(cause, TimeoutError | ConnectionError) for cause in causes)
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not status and not unreachable):
        return Missing, "no such file or folder", False
    if status in (401, 403) or isinstance(error, PermissionError):
        answer = f"HTTP {status}" if status else error
        return (
            DataError,
            f"access is denied ({answer}); check the credentials, and that they have not expired",
            False,
        )
    if status:
        return DataError, f"the server answered HTTP {status}", status >= 500 or status in (408, 429)
    if "Credentials" in type(root).__name__:
        return DataError, f"{root}; for a public S3 bucket, set FSSPEC_S3_ANON=true", False
    shown = causes[1] if isinstance(error, FileNotFoundError) and len(causes) > 1 else error
    lasting = (
        isinstance(shown, ValueError | TypeError | NotImplementedError)
        or "Validation" in type(shown).__name__
    )
    return DataError, f"the transfer failed: {str(shown) or type(shown).__name__}", not lasting
