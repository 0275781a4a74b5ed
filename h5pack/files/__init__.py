"""Finding files and getting at their bytes, be they local, in an archive or remote. Knows nothing of rows."""
