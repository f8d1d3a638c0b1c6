"""Grading answers, and figures with their intervals."""
