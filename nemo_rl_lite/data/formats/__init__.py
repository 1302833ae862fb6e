"""Turns a record of any dataset format, such as Alpaca, ShareGPT or prompt-completion, into a `Row`."""
