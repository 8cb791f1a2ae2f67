"""What the tests share: tiny models, engine drivers and real server processes."""
