"""JSON and lists of any size, in pieces small enough to leave the event loop its turns."""
