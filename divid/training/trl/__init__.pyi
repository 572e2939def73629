from .dataset import to_dataset as to_dataset
from .grpo import GRPOTrainer as GRPOTrainer
from .offline import DPOTrainer as DPOTrainer
from .offline import SFTTrainer as SFTTrainer
from .rewards import format_reward as format_reward
from .rewards import iou_reward as iou_reward
