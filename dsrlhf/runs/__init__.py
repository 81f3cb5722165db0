"""What every stage shares: the run folder, metrics and progress."""
