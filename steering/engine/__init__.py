"""Continuous batching over a paged KV cache. Knows vectors and tokens, not truth or doubt."""
