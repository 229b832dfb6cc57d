"""Which cases each launch of test_dcp_hf_trainer.py runs."""

import os
from functools import partial

from support.trainer.dcp_hf_options import metrics, refusals, variants
from support.trainer.dcp_hf_runs import (
    interrupted,
    resumed,
    resumed_with_adam,
    streamed,
    whole_run,
    with_images,
    with_other_steps,
)
from support.trainer.dcp_hf_setup import (
    rows,
    steps_of,
)
from support.trainer.dcp_hf_sft import sft, sft_defaults

LAUNCHES = {
    "trainer on 2": {
        **{how: partial(whole_run, how) for how in ("ddp", "fsdp", "fully_shard")},
        **{f"adam {how}": partial(resumed_with_adam, how) for how in ("ddp", "fsdp")},
        "stream": streamed,
        "interrupted": interrupted,
        "other steps": with_other_steps,
        "metrics": metrics,
    },
    "options on 2": {
        "variants": variants,
        "images": with_images,
        "refusals": refusals,
        "sft defaults": sft_defaults,
        "sft truncated": partial(sft, "completion", max_length=30),
        "sft packing": partial(sft, "text", packing=True, max_length=44),
        "sft lora": partial(
            sft, "messages", adapter=True, assistant_only_loss=True, padding_free=True, max_length=None
        ),
        "sft dft": partial(sft, "text", fsdp=True, loss_type="dft"),
    },
    "trainer on 3": {
        **{how: partial(whole_run, how) for how in ("ddp", "fsdp")},
        "resumed ddp": partial(resumed, "ddp", 2),
        "resumed at an epoch's end": partial(resumed, "ddp", len(steps_of(rows()))),
        "resumed fully_shard": partial(resumed, "fully_shard", 6),
        "resumed stream": partial(streamed, resume=True),
        "sft tied": partial(sft, "text", fsdp=True, tied=True, fsdp_config={"reshard_after_forward": False}),
        "sft smoothed": partial(sft, "completion", label_smoothing_factor=0.2),
    },
}


def launch(name):
    found = {}
    for case, run in LAUNCHES[name].items():
        found[case] = run()
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # accelerate leaves it set
    return found
