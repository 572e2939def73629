"""The file through which transformers' Auto classes find Divid in a program that has not imported it."""

from pathlib import Path

from divid.storage.files import StrPath, write_text

_MODULE = "auto_divid"
_MODEL = f"{_MODULE}.DividForConditionalGeneration"

MODEL_AUTO_MAP = {"AutoConfig": f"{_MODULE}.DividConfig", "AutoModel": _MODEL, "AutoModelForImageTextToText": _MODEL}
PROCESSOR_AUTO_MAP = {"AutoProcessor": f"{_MODULE}.DividProcessor"}

# Inside `try`, or transformers would advise installing whatever a package index has under that name.
_CODE = '''\
"""Points transformers at the installed Divid library. After `import divid.model` this file is not needed."""

try:
    from divid.model import DividConfig, DividForConditionalGeneration, DividProcessor
except ModuleNotFoundError as error:
    if error.name not in ("divid", "divid.model"):
        raise
    raise ImportError("this model needs the Divid library; in a clone of it, run: pip install .") from None
'''


def write_auto_code(folder: StrPath) -> None:
    """Write the module that the auto maps name."""
    write_text(Path(folder) / f"{_MODULE}.py", _CODE)
