"""What REST and gRPC share: validating, admitting, tokenizing, streaming and cancelling."""
