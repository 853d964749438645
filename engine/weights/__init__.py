"""Where a model's tensors come from, and the formats that they are held in."""
