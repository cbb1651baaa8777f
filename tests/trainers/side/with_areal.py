"""AReaL's own SGLang client, workflow executor, grouping and reward normalisation."""

import json
from pathlib import Path

from areal.api.cli_args import (
    GenerationHyperparameters,
    InferenceEngineConfig,
    MicroBatchSpec,
    NormConfig,
)
from areal.engine import RemoteSGLangEngine
from areal.utils import stats_tracker
from areal.utils.data import Normalization, concat_batch, split_padded_tensor_dict_into_mb_list
from transformers import AutoTokenizer

job = json.loads(Path("job.json").read_text())
config = InferenceEngineConfig(
    backend="sglang:d1",
    consumer_batch_size=64,
    max_head_offpolicyness=64,
    check_trajectory_format=True,
)
engine = RemoteSGLangEngine(config)
engine.initialize(addr=job["sglang"], train_data_parallel_size=1)
engine.set_version(5)


def played(case):
    arguments = {
        "gconfig": GenerationHyperparameters(n_samples=4, **case.get("gconfig", {})),
        "tokenizer": AutoTokenizer.from_pretrained(job["model"]),
        "url": job["url"],
        "max_turns": 3,
    }
    ids = [
        engine.submit(
            {"extra_info": task},
            "forkgym.trainers.areal.Workflow",
            arguments,
            group_size=4,
            is_eval=case.get("is_eval", False),
        )
        for task in case["tasks"]
    ]
    groups = [engine.wait_for_task(task_id, timeout=120) for task_id in ids]
    batch, _ = concat_batch([group for group in groups if group])
    split_padded_tensor_dict_into_mb_list(dict(batch), MicroBatchSpec(n_mbs=2))
    normalised = Normalization(NormConfig(mean_level="group", std_level=None, group_size=4))
    return {
        "sizes": [group and len(group["rewards"]) for group in groups],
        "columns": {name: column.tolist() for name, column in batch.items()},
        "advantages": normalised(batch["rewards"]).tolist(),
        "stats": stats_tracker.export_all(),
    }


try:
    report = {name: played(case) for name, case in job["cases"].items()}
finally:
    engine.destroy()
Path("report.json").write_text(json.dumps(report))
