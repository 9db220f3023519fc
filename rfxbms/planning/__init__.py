"""Planning a study: its power, and the subjects that it needs."""
