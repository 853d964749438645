"""The types and rules that every other part shares. Imports nothing else of ours."""
