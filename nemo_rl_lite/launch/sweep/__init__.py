"""Runs the points of a sweep, side by side where there is room."""
