"""State, sharding, the train step, checkpoints and the loop over rounds."""
