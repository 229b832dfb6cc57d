"""Made-up dumps and logs for the tests of `ccld diagnose`."""
