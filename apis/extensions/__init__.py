"""Routes that no vendor's API has: scores, tokens, monitoring, and the pages."""
