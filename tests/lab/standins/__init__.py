"""Stand-in programs. They run inside a guest, on its system Python."""
