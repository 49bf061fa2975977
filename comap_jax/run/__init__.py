"""The loop, its sources of episodes and its periodic jobs. No other package knows all the rest."""
