"""Reading HDF5 files: what they hold, where their chunks lie, and rows from chunks."""
