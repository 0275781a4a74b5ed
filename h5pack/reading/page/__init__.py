"""A page of charts and pictures of a store, for `info --html` and for notebooks."""
