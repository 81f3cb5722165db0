"""The processes in which users' tools, environments and reward functions run."""
