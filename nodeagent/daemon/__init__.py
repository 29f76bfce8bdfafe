"""The long-running process behind nodeagent.service."""
