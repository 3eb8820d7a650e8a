"""The names under which the first release pickled its `Run` and its outputs."""
