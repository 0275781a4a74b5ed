"""Telling URLs from paths, and parting a URL from its secrets."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_ANY_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s'\"<>]+")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def redact(url: str) -> str:
    """The URL without user, password, query and fragment. Anything but a URL is returned as it is."""
    return split_url(url)[0] if is_url(url) else url


def split_url(url: str) -> tuple[str, Access]:
    """The part of a URL that may be shown, and the rest.

    `urllib.parse.urlsplit` would take the ``?`` of a glob for a query, and end a secret key at its slash.
    """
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
    """The login and query that it takes to reach a path. They must never be shown or stored."""

    scheme: str
    login: str = field(repr=False)
    query: str = field(repr=False)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    def url(self, path: str) -> str:
        """The path with its secrets put back."""
        if not self.is_http:
            return (path.replace("://", f"://{self.login}@", 1) if self.login else path) + self.query
        # Only what cannot be sent is escaped: respelling an escape would break a signature.
        host, slash, tail = path.partition("://")[2].partition("/")
        login = quote(self.login, safe="%:") + "@" if self.login else ""
        return f"{self.scheme}://{login}{host}{slash}" + quote(tail + self.query, safe="%/:=&?~+!$,;'@()*[]")

    def scrub(self, text: str) -> str:
        """A library's message without any secret that it may quote."""
        text = _ANY_URL.sub(lambda match: redact(match[0]), text)
        values = [pair.partition("=")[2] for pair in self.query.split("&")]
        secrets = [self.query, self.login, *self.login.split(":"), *values]
        secrets += [os.environ.get(name, "") for name in _SECRET_VARIABLES]
        for secret in secrets:
            if len(secret) > 3:
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text
