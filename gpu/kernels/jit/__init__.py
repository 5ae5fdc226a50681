"""Kernel sources. Only the compiler and the interpreter import them."""
