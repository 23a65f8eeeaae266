"""What every optimizer shares: checks of arguments and trees, clipping, and optax's protocol."""
