"""How the process ends: one message, and the exit code that shells and schedulers expect."""

import io
import os
import signal
import sys
from contextlib import suppress

import click

from h5pack.cli.terminal import say
from h5pack.errors import H5packError, UsageError
from h5pack.files.urls import redact_all
from h5pack.system import STOPPING, prepare_output


class Stopped(BaseException):
    """A signal arrived. It is not a KeyboardInterrupt, which click would turn into exit code 1."""

    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, _: object) -> None:
    raise Stopped(number)


def _open_closed_streams() -> None:
    """A closed standard stream becomes /dev/null. Otherwise the next file opened would take its number."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            if descriptor:
                setattr(sys, name, open(descriptor, "w", encoding="utf-8", closefd=False))  # noqa: SIM115


def run(command: click.Command) -> int:
    """Run the command, print any error or signal as one message, and return the exit code."""
    _open_closed_streams()
    prepare_output()
    if os.name == "nt" and any(word.startswith("'") and word != "'" for word in sys.argv[1:]):
        say("h5pack: warning: an argument starts with ', which quotes nothing in cmd.exe; use \" there")
    if os.name == "nt" and any(word.count('"') == 1 and word != '"' for word in sys.argv[1:]):
        say('h5pack: warning: an argument holds a lone "; a \\ after a folder cancels its closing quote')
    for number in STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        # On Windows click would expand every argument as a glob, even a regular expression or a column.
        code = command.main(prog_name="h5pack", standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except click.ClickException as error:
        error.show(text := io.StringIO())
        click.echo(redact_all(text.getvalue()), err=True, nl=False)
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Stopped as stop:
        _report(f"stopped by {signal.Signals(stop.number).name}", stop)
        return 128 + stop.number
    except (H5packError, OSError, MemoryError) as error:
        _report(f"error: {str(error) or 'out of memory'}", error)
        return 2 if isinstance(error, UsageError) else 1


def _report(message: str, error: BaseException) -> None:
    with suppress(OSError):  # after SIGHUP there is no terminal
        say(redact_all("\n".join([f"h5pack: {message}", *getattr(error, "__notes__", ())])))
