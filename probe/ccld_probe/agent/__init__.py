"""The agent, which reads the rings of one host from outside the job and streams them to the analyzer."""
