"""Split-KV, for a cache and for any call with few rows and many keys."""
