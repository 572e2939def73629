from .data.spans import parse_spans as parse_spans
from .inference.model import load as load
from .model.config import DividConfig as DividConfig
from .model.modeling import DividForConditionalGeneration as DividForConditionalGeneration
from .model.processing import DividProcessor as DividProcessor
from .searching.run import search as search

__version__: str
