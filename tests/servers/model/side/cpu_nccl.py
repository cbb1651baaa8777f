"""Lets vLLM's NCCL transfer run on a CPU, in a worker or in the trainer that imports this.

Only the communicator is replaced. The ranks meet in vLLM's own store, which also carries tensors.
"""

import torch
from vllm.distributed.device_communicators import pynccl


class Communicator:
    def __init__(self, group, device):
        self.group, self.device = group, "cpu"
        assert group.all_gather_obj(group.rank) == [*range(group.world_size)]

    def broadcast(self, tensor, src, stream):
        for part in tensor.detach().view(-1).split(1 << 18):  # The store takes at most 8 MB.
            part.copy_(self.group.broadcast_obj(part.clone(), src))

    def destroy(self):
        self.group = None


class Extension:
    """vLLM imports a worker's extension, and that is all that is needed."""


pynccl.PyNcclCommunicator = Communicator
torch.cuda.current_stream = torch.accelerator.synchronize = lambda: None
torch.accelerator.current_device_index = lambda: 0
