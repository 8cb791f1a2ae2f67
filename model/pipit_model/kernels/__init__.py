"""The operations that a transformer is made of: one interface, and a backend for each device."""
