"""`ccld check`: a module for each thing that is tested."""
