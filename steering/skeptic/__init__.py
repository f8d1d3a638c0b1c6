"""The second pass: what it reads, the head that weighs it, and the verdict."""
