"""Seeing inside the chains: POST /explain, and the page at /inspect."""
