"""What a config would need on a TPU slice, found by compiling it there without chips or weights."""
