"""Pure decisions: from a configuration and facts to reasons and a graph of steps."""
