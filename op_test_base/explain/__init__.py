"""Find the smallest call that shows a failure, and the condition under which calls fail."""
