"""The questions that follow. Each rearranges the evidence and calls `selection`."""
