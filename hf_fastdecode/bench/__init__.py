"""`python -m hf_fastdecode.bench`: this package beside stock transformers, in one run. The modules are private."""
