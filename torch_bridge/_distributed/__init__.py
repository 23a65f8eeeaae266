"""DTensors: where a shard lies, and turns at whole tensors."""
