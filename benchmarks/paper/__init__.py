"""The experiments of the Skepticism Modeling paper (arXiv 2409.06601)."""
