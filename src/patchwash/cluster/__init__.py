"""Run the parts of a job on Ray."""
