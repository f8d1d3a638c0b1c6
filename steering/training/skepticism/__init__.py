"""Skepticism Modeling's two training stages."""
