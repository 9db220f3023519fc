"""Labelled tables of log evidences, and every check of what users pass in."""
