"""What can be set, and how flags, variables and files set it."""
