"""Protocol buffer definitions and their generated stubs."""
