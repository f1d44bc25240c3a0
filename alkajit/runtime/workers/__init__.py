"""Worker processes, which compile the parts of a long kernel side by side."""
