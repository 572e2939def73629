"""Generating text: the hooks of transformers' `generate`, the decode step, and its CUDA graphs."""
