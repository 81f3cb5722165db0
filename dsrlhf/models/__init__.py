"""The policy, the scalar head, LoRA and the packed forward pass."""
