"""What agents and the analyzer share: the gRPC protocol, the layouts of its tables, and the codes in them."""
