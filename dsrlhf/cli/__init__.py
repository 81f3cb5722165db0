"""The command line. Heavy imports happen only inside a command."""
