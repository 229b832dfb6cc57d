"""Traces in the format of ByteDance-Seed/StragglerAnalysis, as the telemetry that ccld would have had of the job."""
