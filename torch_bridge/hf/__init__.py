"""One-line changes for Hugging Face's libraries. None of them is imported until it is needed."""

from torch_bridge.hf._fused_loss import fuse_loss
from torch_bridge.hf._log_probs import token_log_probs
from torch_bridge.hf._trainer import configure

__all__ = ["configure", "fuse_loss", "token_log_probs"]
