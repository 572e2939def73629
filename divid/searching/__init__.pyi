from .findings import Hit as Hit
from .run import search as search
