"""Delimited text: detecting how a file is written, cutting it into blocks, and parsing each into a table."""
