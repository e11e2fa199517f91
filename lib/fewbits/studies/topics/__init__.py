"""Sample inputs that the manual names."""
