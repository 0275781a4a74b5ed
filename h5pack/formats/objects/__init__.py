"""From Python objects to rows."""
