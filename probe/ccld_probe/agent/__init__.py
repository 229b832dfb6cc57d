"""The node agent: reads rings from outside and streams them to the analyzer. Its modules are private."""
