"""`divid compare`, which puts Divid and its rivals to the same questions, on one backbone's weights."""
