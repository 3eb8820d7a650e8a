"""`python -m hf_fastdecode.run COMMAND ...` runs a command with every model patched, in its child processes too."""
