"""From a table's columns to the store's fields: choose, transform, cast and stack."""
