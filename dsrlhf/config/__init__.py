"""Typed settings and their loading."""
