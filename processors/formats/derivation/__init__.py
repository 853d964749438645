"""Reads a format off the differences between what a template renders for sample conversations."""
