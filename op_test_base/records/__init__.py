"""Plain data and its files. Nothing here imports Paddle."""
