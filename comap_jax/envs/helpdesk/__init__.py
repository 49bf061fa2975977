"""A support desk in plain English, with JSON tools, for a pretrained model to learn with no expert."""
