"""Each stored file, read and written. Nothing here imports Paddle."""
