"""`make campaign`: the agent is killed, or the power is cut, and the node must end as it would have."""
