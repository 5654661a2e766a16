import torch
from torch import distributed

distributed.init_process_group("gloo")
total = torch.tensor(distributed.get_rank() + 1)
distributed.all_reduce(total)
print(f"the sum of {distributed.get_world_size()} ranks is {total}")
distributed.destroy_process_group()
