"""A file for each optimizer's rule. `rule.py` says what a rule is."""
