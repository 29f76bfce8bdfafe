"""Every effect on the machine, and every look at it."""
