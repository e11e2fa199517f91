"""Quantized checkpoints, read lazily. `docs/files.md` describes each layout."""
