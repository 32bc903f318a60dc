"""Planning a job's memory, and holding it to the plan."""
