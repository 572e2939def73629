"""How sequences are packed into rows, planned once for every layer, and kept in a cache."""
