"""Token ids in, token ids out: scheduling, the KV pool, and the process that runs them."""
