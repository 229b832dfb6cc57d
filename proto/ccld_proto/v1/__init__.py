"""Package `ccld.v1`. `make proto` generates the code here from the .proto files."""
