"""Speed and memory, beside TRL. `make bench` runs them; docs/benchmarks.md has the method."""
