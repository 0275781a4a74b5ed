"""CSV and other delimited text. ``reader`` is the way in, and a file passes through the others in this order.

| Module | Job |
|---|---|
| ``textfile``, ``totals`` | Open the file, cut it into blocks of whole rows, and pass over its totals |
| ``detection``, ``preamble``, ``layout``, ``header`` | Find its ``dialect``: delimiter, titles, header |
| ``sample``, ``plan`` | Find the type of each column, and so the way to read it |
| ``parser``, ``converter`` | Split a block into cells, and make a table of them |

``grammar``, ``cells`` and ``column_types`` define in plain Python what ``kernels`` and ``arrow`` do faster.
"""
