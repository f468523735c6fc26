"""Start, watch and end the processes that a kernel may kill: workers, ranks, risky samples and mutants."""
