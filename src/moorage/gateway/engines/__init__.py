"""What the gateway learns from inference engines, and does with them, beyond plain HTTP.

`vllm.py`, `sglang.py` and `llamacpp.py` have all that is particular to one engine. Whenever a source
is silent, slow or wrong, the router goes on with its own estimate, and `Backend.sources` says why.
"""
