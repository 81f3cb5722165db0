"""Environments. `Env` in rl/types.py is their protocol."""
