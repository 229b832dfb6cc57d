"""Ring files, in which the probe records a rank's operations, and the directory that holds them."""
