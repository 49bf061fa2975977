"""What predicts a next state, and how a prediction is compared with the real one."""
