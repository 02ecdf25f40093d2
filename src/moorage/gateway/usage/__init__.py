"""The tokens that each request has used, and the limits on them."""
