"""Split-KV, and the loop for few query rows."""
