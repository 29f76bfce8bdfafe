"""The agent as an operator meets it, in lab guests."""
