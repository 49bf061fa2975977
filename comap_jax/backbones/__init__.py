"""The model that an experiment names, made ready to train and to sample from."""
