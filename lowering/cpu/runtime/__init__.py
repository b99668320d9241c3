"""The native runtime, and the table that it interprets."""
