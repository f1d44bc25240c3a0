"""Records launches, and builds CUDA graphs of them."""
