"""The tokens that each request has used."""
