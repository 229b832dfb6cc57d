"""The gRPC contract between agents and the analyzer."""
