"""Telling URLs from paths, and parting a URL from its secrets."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote, unquote

# With a chain of fsspec's, such as simplecache::, before it.
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_ANY_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s\"<>]+(?<![:;,.)'])")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SENDABLE = "%/:=&?~+!$,;'@()*[]"

# The parameters that S3, Google and CloudFront sign a URL with, and those that Azure puts beside its `sig`.
_SIGNING = re.compile(
    r"(?i)(?:x-amz-[^=]*|x-goog-[^=]*|\w*access(?:key)?id|signature|expires|policy|key-pair-id)="
)
_AZURE_SIGNING = re.compile(r"(?i)s(?:ig|[eiprstv]|pr|rt|ip|es|dd|cid|k\w+|\w*oid)=")
# Other proofs of access, which may be renewed while the file stays the same.
_CREDENTIAL = re.compile(
    r"(?i)(?![^=]*(?:page|next|continuation)[_-]?token=)"
    r"[^=]*(?:token|secret|passw\w*|pwd|auth|authorization|signature|hmac|jwt)_*="
)
# A version, or a value that is too short to be a secret.
_HARMLESS = re.compile(
    r"(?i)(?:versionid|generation)=.*|(?![^=]*(?:key|code|pass|sig|auth|token|secret))[\w.-]+=[\w.,-]{0,12}"
)
_DIGEST = re.compile(r"(?:[^=]*=)?~[0-9a-f]{12}")


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def redact(url: str) -> str:
    """The URL without user, password, query and fragment. Anything but a URL is returned as it is."""
    return split_url(url)[0] if is_url(url) else url


def url_name(url: str) -> str:
    """What the file at a URL is known by: its redacted URL, and its `Access.choice`."""
    path, access = split_url(url)
    return path + access.choice


def redact_all(text: str) -> str:
    """A message without the secrets of any URL in it."""
    return _ANY_URL.sub(lambda match: url_name(match[0]), text)


def split_url(url: str) -> tuple[str, Access]:
    """The path of a URL, which may be shown, and the rest. On a web server its names are unescaped.

    `urllib.parse.urlsplit` would take the ``?`` of a glob for a query, and end a secret key at its slash.
    """
    scheme, _, rest = url.partition("://")
    scheme, query = scheme.lower(), ""
    is_http = scheme in ("http", "https")
    # Outside HTTP a question mark is a wildcard, unless parameters follow it.
    if mark := re.search(r"[?#]" if is_http else r"\?(?=[^/?]*=)", rest):
        rest, query = rest[: mark.start()], rest[mark.start() :].partition("#")[0]
    # A secret key may hold a slash, which is then not the start of the path; a port is.
    login = re.match(r"([^/]*|[^/:@\[]*:(?!\d*/)[^@]*)@", rest)
    if login and scheme in ("az", "abfs", "abfss") and ":" not in login[1]:
        login = None  # container@account
    host, *steps = rest[login.end() if login else 0 :].split("/")
    names = list(map(unescape_name, steps)) if is_http else steps
    spellings = tuple(
        pair for pair in zip(names, steps, strict=True) if is_http and quote(pair[0]) != pair[1]
    )
    return "/".join([f"{scheme}://{host}", *names]), Access(
        scheme, login[1] if login else "", query, spellings
    )


def unescape_name(step: str) -> str:
    """The name that one step of a web path stands for."""
    return unquote(step, errors="surrogateescape").replace("/", "%2F").replace("\0", "%00")


def unsigned_parameters(query: str) -> list[str]:
    """The parameters of a query, such as ``id=1``, without those of a signature."""
    pairs = [pair for pair in query[1:].split("&") if pair]
    is_azure = any(pair.startswith("sig=") for pair in pairs)
    return [pair for pair in pairs if not (_SIGNING.match(pair) or (is_azure and _AZURE_SIGNING.match(pair)))]


def _shown(parameter: str) -> str:
    if _HARMLESS.fullmatch(parameter) or _DIGEST.fullmatch(parameter):
        return parameter
    name = re.match(r"[\w.-]{1,20}=(?=[^=])", parameter)
    return f"{name[0] if name else ''}~{hashlib.sha256(os.fsencode(parameter)).hexdigest()[:12]}"


@dataclass(frozen=True)
class Access:
    """What it takes to reach a path. The login and query must never be shown or stored."""

    scheme: str
    login: str = field(repr=False)
    query: str = field(repr=False)
    #: Names, and how the URL spelled them. Spelling one otherwise would break a signature.
    spellings: tuple[tuple[str, str], ...] = ()

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @cached_property
    def choice(self) -> str:
        """The part of the query that says which file is meant. A value that may be secret is a digest."""
        shown = [_shown(pair) for pair in unsigned_parameters(self.query) if not _CREDENTIAL.match(pair)]
        return "?" + "&".join(shown) if shown else ""

    def url(self, path: str) -> str:
        """The path with its secrets put back."""
        path = path.removesuffix(self.choice)
        if not self.is_http:
            return (path.replace("://", f"://{self.login}@", 1) if self.login else path) + self.query
        host, *names = path.partition("://")[2].split("/")
        spellings = dict(self.spellings)
        steps = [spellings.get(name) or quote(os.fsencode(name)) for name in names]
        query = "&".join(pair for pair in self.query[1:].split("&") if not _DIGEST.fullmatch(pair))
        tail = "".join(f"/{step}" for step in steps) + (query and f"?{query}")
        login = quote(self.login, safe="%:") + "@" if self.login else ""
        return f"{self.scheme}://{login}{host}" + quote(tail, safe=_SENDABLE)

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
