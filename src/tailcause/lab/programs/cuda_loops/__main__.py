import sys

import torch

from .plain import accelerate, ddp, deepspeed, every1, every50, fsdp, graph
from .trainers import lightning, trainer

torch.set_num_threads(1)
loops = (every1, every50, accelerate, graph, trainer, lightning, ddp, fsdp, deepspeed)
{loop.__name__: loop for loop in loops}[sys.argv[1]]()
