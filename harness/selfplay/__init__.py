"""Self-play: the sides of a game, the pool of opponents, and their ratings."""
