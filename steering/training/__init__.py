"""Question files, and fitting a bundle on them. Serving imports none of this."""
