"""transformers' own modules, for the DTensor backend: how they are built, run, probed, loaded and exported.

Preflight and the workers both use this package. Importing any part of it imports torch and transformers.
"""
