"""YAML recipes with bases and `key=value` overrides, checked by pydantic. Each error names its line."""
