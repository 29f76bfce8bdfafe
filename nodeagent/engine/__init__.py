"""Runs any graph of steps. It knows nothing of GPUs."""
