"""Reads JSON, CSV, Parquet and Arrow files, and hub datasets, into records."""
