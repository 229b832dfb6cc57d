"""What DCP is measured against, and a simulator that executes any of their plans."""
