"""The passes that optimise inside loops."""
