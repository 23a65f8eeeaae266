"""`python -m torch_bridge.demo`. Copy `finetune.py`; the other files check and measure."""
