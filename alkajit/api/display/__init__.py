"""What functions and reports show in a terminal or a notebook."""
