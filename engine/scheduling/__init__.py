"""Which tokens each step computes, and which blocks of the KV cache they use."""
