"""Throwaway GPU nodes with real systemd, apt and Kubernetes. docs/development/lab.md is the manual."""

from .api import Node
from .host import why_not
from .layers import LabError

__all__ = ["LabError", "Node", "why_not"]
