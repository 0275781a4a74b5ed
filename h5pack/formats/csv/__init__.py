"""Delimited text: detecting how a file is written, cutting it into blocks, and parsing each into a table.

``reader`` is the way in. ``textfile`` opens a file, has ``detection``, ``layout`` and ``header`` find its
``dialect``, and cuts blocks. ``parser`` splits a block into cells, and ``converter`` gives them their types.
``grammar``, ``cells`` and ``columns`` define in plain Python what ``kernels`` and ``arrow`` do faster.
"""
