"""Views of GPU memory, its ordering with streams, and its lifetime."""
