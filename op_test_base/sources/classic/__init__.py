"""The classic form of OpTest: `op_type`, `inputs`, `attrs` and `outputs`, as Paddle's op_test.py has them."""
