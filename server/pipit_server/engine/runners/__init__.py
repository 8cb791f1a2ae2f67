"""Three ways to run a decoder's plan: kernel by kernel, replayed, or as a CUDA graph."""
