"""A cheap multi-turn game: open a combination lock."""
