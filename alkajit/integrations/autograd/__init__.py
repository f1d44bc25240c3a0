"""Calls under PyTorch's and JAX's transforms."""
