"""The memories that users hold: add, recall, search, forget."""
