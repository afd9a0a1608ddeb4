"""The table of imported families, by the `model_type` in a Hugging Face config."""

from longchar.checkpoints.families.bart import Bart
from longchar.checkpoints.families.base import Family
from longchar.checkpoints.families.bert import Bert
from longchar.checkpoints.families.led import LED
from longchar.checkpoints.families.longformer import Longformer
from longchar.checkpoints.families.mt5 import MT5
from longchar.checkpoints.families.roberta import Roberta
from longchar.checkpoints.families.t5 import T5
from longchar.checkpoints.families.xlm_roberta import XLMRoberta
from longchar.registry import Registry

# An export takes the last family that claims the model, so special cases follow general ones.
FAMILIES: Registry[Family] = Registry(
    "family",
    Family,
    {
        "t5": T5,
        "mt5": MT5,
        "bert": Bert,
        "roberta": Roberta,
        "xlm-roberta": XLMRoberta,
        "longformer": Longformer,
        "bart": Bart,
        "led": LED,
    },
)
