"""Tools built on the library, one folder each. None imports another, and the library imports none."""
