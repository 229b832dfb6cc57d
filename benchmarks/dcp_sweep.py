"""Trains a small model of every causal, masked and image-text type in transformers for one step, on 2 gloo ranks.

The samples are packed and cut. A type is exact if its loss and gradient are those of the untouched model on each sample
alone, and refused if the trainer raises a TrainerError. The sweep fails if any type is wrong or crashes.
"""

import argparse
import collections
import gc
import json
import os
import re
import sys
from pathlib import Path

# Before the imports, which read them. Some default configs would ask a model hub.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import transformers.models.llama.modeling_llama  # noqa: F401 (what all models import, once for all forks)
from sweep.isolation import outcome_of
from sweep.options import OPTIONS
from sweep.reference import FAMILIES

OUTCOMES = ["exact", "refused", "wrong", "crashed", "not built"]


def cases():
    """Yield each case's row in the table, name, family, model type and settings."""
    for family, types in FAMILIES.items():
        for model_type in types:
            yield family, model_type, family, model_type, {}
    for name, (family, settings) in OPTIONS.items():
        yield "options", name, family, name.partition("+")[0], settings


def cause_of(refusal):
    """Return a refusal's first sentence, without the names and numbers that differ between models."""
    sentence = re.split(r"(?<=[a-z)])\. ", refusal)[0]
    return re.sub(r"\b[A-Z]\w*[a-z0-9][A-Z]\w*|\b\w+(\.\w+){2,}|(?<![\w.])\d[\d.,e%+-]*", "_", sentence)


def print_summary(results):
    outcomes = OUTCOMES + ["built"] * any(each["outcome"] == "built" for each in results)
    rows = {family: [each for each in results if each["family"] == family] for family in FAMILIES}
    rows["all types"] = [each for row in rows.values() for each in row]
    rows["options"] = [each for each in results if each["family"] == "options"]
    print(f"\n{'':12}" + "".join(f"{outcome:>11}" for outcome in outcomes))
    for label, row in rows.items():
        counts = collections.Counter(each["outcome"] for each in row)
        print(f"{label:12}" + "".join(f"{counts[outcome]:11}" for outcome in outcomes))
    causes = collections.defaultdict(list)
    for each in results:
        if each["outcome"] == "refused":
            causes[cause_of(each["detail"])].append(each["type"])
    for cause, types in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"\nRefused, {len(types)}: {cause}\n  {' '.join(types)}")
    for outcome in ("not built", "wrong", "crashed"):
        if found := [each for each in results if each["outcome"] == outcome]:
            print(f"\n{outcome.capitalize()}:")
            print(*(f"  {each['type']} ({each['family']}): {each['detail']}" for each in found), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as llama; by default all")
    parser.add_argument("--family", choices=[*FAMILIES, "options"], help="options are settings that are off by default")
    parser.add_argument("--json", type=Path, help="write each type's outcome to this file")
    parser.add_argument("--ddp", action="store_true", help="wrap each model in DistributedDataParallel")
    parser.add_argument("--build-only", action="store_true", help="run only the references")
    parser.add_argument("--verbose", action="store_true", help="show the ranks' output and tracebacks")
    arguments = parser.parse_args()
    chosen = [case for case in cases() if arguments.family in (None, case[0])]
    if unknown := set(arguments.types) - {case[1] for case in chosen}:
        parser.error(f"no such model type: {', '.join(sorted(unknown))}")
    gc.freeze()  # or each fork's first collection copies the whole heap
    results = []
    for row, name, *case in chosen:
        if name in arguments.types or not arguments.types:
            how = {"ddp": arguments.ddp, "build_only": arguments.build_only, "verbose": arguments.verbose}
            outcome, detail = outcome_of(*case, **how)
            results.append({"family": row, "type": name, "outcome": outcome, "detail": detail})
            print(f"{row} {name}: {outcome}. {detail}", file=sys.stderr, flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print_summary(results)
    return any(each["outcome"] in ("wrong", "crashed") for each in results)


if __name__ == "__main__":
    sys.exit(main())
