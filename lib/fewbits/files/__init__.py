"""Reading what users bring: tensors, models, text and captured steps. Start with `stored.py` and `tensors.py`."""
