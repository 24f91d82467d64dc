"""Times, checks and traces runs."""
