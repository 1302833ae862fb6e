"""Turns a config of NeMo-RL's into settings of ours that mean the same. Needs no model, data or network."""
