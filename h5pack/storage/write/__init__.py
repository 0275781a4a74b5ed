"""Writing a store: rows to chunks, chunks to the file, all or nothing."""
