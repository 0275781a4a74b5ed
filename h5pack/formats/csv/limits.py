"""Sizes past which text is refused, so that a file that is no table cannot fill the memory."""

#: One row, with any line breaks inside its quotes. Two million cells of ``%.18e`` fit.
MAX_ROW_BYTES = 64 << 20
#: The cells of one block once ``--pad-rows`` has filled its short rows.
MAX_PADDED_CELLS = 20_000_000
