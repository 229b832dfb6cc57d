"""The measurements and statistical tests that the slow rules share. Nothing here makes a finding."""
