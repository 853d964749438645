"""Rendering chat templates, and finding out what they need."""
