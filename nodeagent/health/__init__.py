"""Pure rules from observations to findings, shared by the daemon and `doctor`."""
