"""Who may call, and what a call may hold: keys, places in a queue, bytes and threads."""
