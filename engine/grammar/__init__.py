"""Compiling grammars in processes that can be killed, and masking logits with them."""
