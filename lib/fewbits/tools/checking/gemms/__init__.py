"""Is this GEMM's output sound? A search for its bits, then a comparison of its errors, then the usual faults."""
