"""Parquet schemas, chat tokenising, packing and batch order."""
