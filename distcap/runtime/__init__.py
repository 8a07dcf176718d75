"""Running a job: planning, slices, the three stages and signals."""
