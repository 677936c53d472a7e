"""The result store: its format, chunks, location and lock. Only this package knows its bytes."""
