"""A parameter's state: its layout, its checkpoints, and its form in torch.optim."""
