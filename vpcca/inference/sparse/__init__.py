"""The sparse model's solvers, one algorithm a file."""
