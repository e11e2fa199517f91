"""How fast is the emulation? What `10_speed` times, how it times it, and the peers that it is set beside."""
