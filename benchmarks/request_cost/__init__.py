"""What one request can cost the server and its other clients."""
