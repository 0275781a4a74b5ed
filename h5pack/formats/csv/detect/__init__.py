"""Working out how a text file is written, and the names and types of its columns."""
