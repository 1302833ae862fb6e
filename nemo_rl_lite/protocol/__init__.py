"""All that passes between the driver and the workers. Importing it does not import torch."""
