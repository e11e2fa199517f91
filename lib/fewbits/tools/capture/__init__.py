"""Saving the tensors of one step."""
