"""Run a Case in dygraph, as a PIR program or as a legacy program, and return arrays."""
