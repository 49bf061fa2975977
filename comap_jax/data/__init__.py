"""Episodes: what they hold, how they are stored, and how they are packed into rows."""
