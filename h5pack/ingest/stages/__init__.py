"""The stages of the conversion loop, each of which sees every result in order and keeps its own state."""
