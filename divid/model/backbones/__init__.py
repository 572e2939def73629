"""The language models, vision towers and whole VLMs whose modules Divid reuses: one file for each family."""
