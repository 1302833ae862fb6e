"""Turns the user's dataset files into tokens and loss masks. The entry point is `prepare.prepare`, on the driver.

A row passes through `readers`, `formats`, `chat` and `tokenization` in that order, and is stored in the `cache`.
"""
