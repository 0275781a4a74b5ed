"""From bytes to tables: one module or folder for each format, listed in `registry`."""
