"""What the analyses return, and how it prints."""
