"""The public names, with one file for each."""
