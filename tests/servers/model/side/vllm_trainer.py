"""Sends a folder's weights with vLLM's own trainer and HTTP client, as on a GPU."""

import os
import socket
import sys
import traceback

import cpu_nccl  # noqa: F401
import requests
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLTrainerInitInfo,
    NCCLTrainerWeightTransferEngine,
)

# After an error, Python would wait for vLLM's thread, which is still in the broadcast.
sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
url, folder = sys.argv[1:]
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
workers = requests.get(f"{url}/get_world_size").json()["world_size"]
client = HTTPVLLMWeightSyncClient(url)
sender = NCCLTrainerWeightTransferEngine.trainer_init(
    NCCLTrainerInitInfo(
        master_address="127.0.0.1", master_port=port, world_size=1 + workers, rank=0, packed=False
    ),
    client=client,
    source=ModuleSource(AutoModelForCausalLM.from_pretrained(folder)),
)
sender.send_weights()
client.shutdown_weight_transfer_engine()
sender.shutdown()
