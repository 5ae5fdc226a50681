"""Choosing each step's kernel, by the heuristic's rules or by measured time."""
