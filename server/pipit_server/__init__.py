"""The server: an engine in a worker process, behind REST and gRPC front ends."""
