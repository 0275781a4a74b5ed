"""Cutting text into blocks of whole rows, and parsing each into a table."""
