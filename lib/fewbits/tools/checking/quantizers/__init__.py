"""Is this quantizer's output sound? Its scales are judged first, then its elements under those scales."""
