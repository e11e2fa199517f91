"""Choosing a format, and the layers that stay out of it."""
