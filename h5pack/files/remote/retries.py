"""Which failures of a request may pass, trying again after those, and the words for the others."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from h5pack.errors import DataError, H5packError
from h5pack.files.urls import Access

T = TypeVar("T")

#: The waits before the second and later attempts of a request.
RETRY_SECONDS = (0.1, 0.3, 1.0, 2.0, 4.0)
_LONGEST_RETRY_AFTER_SECONDS = 120


class Missing(DataError):
    """The server says that there is no such file."""


class Changed(DataError):
    """The server has another version of the file than the one that was being read."""

    def __init__(self, problem: str = "the file changed while it was being read", **place: Any) -> None:
        super().__init__(problem, **place)


class ShortRead(Exception):
    """An answer does not hold the bytes that were asked for."""

    def __init__(self, received: int, expected: int) -> None:
        super().__init__(f"got {received:,} bytes of {expected:,}, so it was cut short or has changed")


class BadStatus(Exception):
    """A web server's answer is not the one that was asked for."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


class _Failure(NamedTuple):
    problem: str
    may_pass: bool = False
    retry_after: float = 0
    kind: type[DataError] = DataError


def with_retries(request: Callable[[], T], path: str, access: Access) -> T:
    """The result of a request. Whatever goes wrong becomes a `DataError` that shows no secret."""
    for seconds in (*RETRY_SECONDS, None):
        try:
            return request()
        except (H5packError, MemoryError):
            raise
        except Exception as error:  # it quotes the URL, so it must not be the context of our own
            error.__traceback__ = None  # fsspec ties it into a cycle, with the callers' frames and buffers
            failure = _diagnose(error)
        if seconds is None or not failure.may_pass:
            break
        spread = random.SystemRandom().uniform(0.75, 1.25)  # so that many ranks do not return at once
        time.sleep(max(seconds * spread, failure.retry_after))
    tried = f" (tried {len(RETRY_SECONDS) + 1} times)" if failure.may_pass else ""
    raise failure.kind(access.scrub(failure.problem) + tried, path=path)


def _diagnose(error: Exception) -> _Failure:
    root: BaseException = error
    while root.__cause__ is not None:
        root = root.__cause__
    status, headers, code = _answer_of(root)
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return _Failure("no such file or folder", kind=Missing)
    if status in (401, 403) or isinstance(error, PermissionError):
        answer = error if isinstance(error, PermissionError) else f"HTTP {status}"
        return _Failure(f"access is denied ({answer}); check the credentials, and that they have not expired")
    if status:
        may_pass = status >= 500 or status in (408, 429) or code == "RequestTimeout"
        problem = f"the server answered HTTP {status}" + (f" ({code})" if code else "")
        return _Failure(problem, may_pass, _parse_retry_after(headers.get("retry-after", "")))
    # By name, as their libraries are imported only for some URLs.
    kinds = {kind.__name__ for kind in type(root).__mro__}
    if kinds & {"NoCredentialsError", "PartialCredentialsError"}:
        return _Failure(f"{root}; for a public S3 bucket, set FSSPEC_S3_ANON=true")
    lasting = (
        isinstance(error, ValueError | TypeError | NotImplementedError) or "ParamValidationError" in kinds
    )
    problem = str(error) or str(root) or type(error).__name__
    return _Failure(f"the transfer failed: {problem}", may_pass=not lasting)


def _answer_of(error: BaseException) -> tuple[int, Mapping[str, str], str]:
    """The HTTP status behind an error, or 0, with the headers and S3's name for the error."""
    if isinstance(error, BadStatus):
        return error.status, error.headers, ""
    if isinstance(answer := getattr(error, "response", None), dict):  # botocore
        about = answer.get("ResponseMetadata", {})
        code = answer.get("Error", {}).get("Code", "")
        return about.get("HTTPStatusCode", 0), about.get("HTTPHeaders", {}), "" if code.isdigit() else code
    return 0, {}, ""


def _parse_retry_after(header: str) -> float:
    """The seconds to wait, from a number or a date."""
    from email.utils import parsedate_to_datetime

    with suppress(TypeError, ValueError):
        seconds = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
        return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)
    return 0
