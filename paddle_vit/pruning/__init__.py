"""Weight masks and structured pruning, with least-squares reconstruction."""
