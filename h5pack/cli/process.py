"""How the process ends: one message, and the exit code that shells and schedulers expect."""

import os
import signal
import sys

import click

from h5pack.cli.terminal import say
from h5pack.errors import H5packError, UsageError


class Stopped(BaseException):
    """A signal arrived. It is no KeyboardInterrupt, which click would turn into exit code 1."""

    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, _: object) -> None:
    raise Stopped(number)


def run(command: click.Command) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        code = command.main(prog_name="h5pack", standalone_mode=False)
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except click.ClickException as error:
        error.show()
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
    say("\n".join([f"h5pack: {message}", *getattr(error, "__notes__", ())]))
