"""Looking for faults in a quantized checkpoint. Read `audit.py` first: each other module gives it one kind of flag."""
