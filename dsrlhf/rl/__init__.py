"""One step of policy optimisation. trainers/ppo.py calls its parts in order."""
