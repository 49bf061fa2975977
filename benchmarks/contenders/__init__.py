"""Each module runs the workload in a process of its own, and reports seconds per decision."""
