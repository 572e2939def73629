from .config import LGMRConfig as LGMRConfig
from .grounder import Grounder as Grounder
from .grounder import Grounding as Grounding
from .grounder import load as load
from .modeling import LGMR as LGMR
