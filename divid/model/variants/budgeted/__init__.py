"""Table 16's rivals. Each gives the language model a share of Full's rows, its `budget`."""
