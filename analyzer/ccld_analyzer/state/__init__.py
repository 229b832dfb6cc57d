"""What is known of a job, whatever the source."""
