"""gRPC: translations between protocol buffers and the service layer."""
