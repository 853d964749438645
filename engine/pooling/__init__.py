"""Models that give one vector or score for a whole input."""
