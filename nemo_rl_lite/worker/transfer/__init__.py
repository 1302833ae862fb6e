"""Sends the trainers' weights to the samplers that run apart, rank to rank."""
