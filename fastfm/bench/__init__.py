"""`fastfm bench`: our ops and models beside stock PyTorch, on this machine."""
