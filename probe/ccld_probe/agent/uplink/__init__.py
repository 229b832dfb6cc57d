"""The agent's gRPC stream to the analyzer, and the encoding of the batches that it carries."""
