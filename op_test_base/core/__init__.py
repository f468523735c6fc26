"""The nouns, as plain data. Nothing here imports Paddle or touches a file."""
