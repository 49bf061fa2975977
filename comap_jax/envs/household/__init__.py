"""Small generated games, with a domain and wording of their own, that need no download."""
