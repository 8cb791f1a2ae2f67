"""What the front end costs, with a stand-in for the engine: `python -m benchmarks.front_end`."""
