"""The model's side of a loop: logits for the next token, from the model's own forward or from a replayed one."""
