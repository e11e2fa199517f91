"""Checking a kernel: which arithmetic gave its output, and how far a right one can err."""
