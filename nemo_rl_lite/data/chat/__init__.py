"""Renders a conversation with a chat template, finds its loss mask, and checks that nothing is left out."""
