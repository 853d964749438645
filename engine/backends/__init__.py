"""Implementations of the few operations that models are written in."""
