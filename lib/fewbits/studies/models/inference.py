"""Where `batches_of` was."""

from .scoring import batches_of as batches_of
