"""The driver's side of the samplers that run apart from the trainers."""
