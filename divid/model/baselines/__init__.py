"""What the paper compares Divid with, and its ablations. Each file defines a `Method` and what only that needs."""
