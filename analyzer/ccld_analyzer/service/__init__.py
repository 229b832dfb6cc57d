"""The running analyzer: its gRPC endpoint, its clock, its main loop, and the publishing of diagnoses."""
