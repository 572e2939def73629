from .dataset import VideoDataset as VideoDataset
from .dataset import collate as collate
from .run import train as train
