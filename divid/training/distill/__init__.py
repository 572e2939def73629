"""`divid distill`: a VLM teaches its own conversion, from videos with no labels."""
