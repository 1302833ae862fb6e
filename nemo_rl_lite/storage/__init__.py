"""Files that appear whole or not at all, and the means to tell that they are ours and undamaged."""
