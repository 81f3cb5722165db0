"""What a command does outside a run."""
