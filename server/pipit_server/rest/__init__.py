"""REST: the HTTP plumbing, and in dialects/ the translations to the service layer."""
