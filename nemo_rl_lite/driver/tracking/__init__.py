"""What the user sees of a run: the console, the files in `output_dir`, trackers and the report."""
