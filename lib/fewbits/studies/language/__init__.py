"""The models that notebooks study: loading, tracing, training and scoring them."""
