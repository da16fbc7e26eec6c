"""The planner, the checkers, the doctor and the benchmark. Each is imported on first use."""
