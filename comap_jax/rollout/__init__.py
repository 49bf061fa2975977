"""Playing episodes: the scheduler, the episode loop, demonstrations and labels."""
