"""How frames go through a tower: at two sizes and any aspect, without unchanged ones, in chunks, in int8."""
