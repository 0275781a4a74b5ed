"""Printing text with control characters escaped, so that names in the data cannot drive the terminal."""

import re

import click


def printable(text: str) -> str:
    """Spell out control characters other than the line feed."""
    unsafe = "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    """A message, on stderr."""
    click.echo(printable(text), err=True)


def show(text: str) -> None:
    """A report that was asked for, on stdout."""
    click.echo(printable(text))
