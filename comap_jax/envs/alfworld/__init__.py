"""ALFWorld: household tasks in text, played from the benchmark's own game files."""
