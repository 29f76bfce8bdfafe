"""Package managers: one contract, and apt and dnf behind it."""
