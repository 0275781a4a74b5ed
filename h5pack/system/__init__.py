"""All that differs between operating systems. `posix` documents the names, and `windows` has the same."""

import sys

if sys.platform == "win32":
    from h5pack.system.windows import *  # noqa: F403
else:
    from h5pack.system.posix import *  # noqa: F403
