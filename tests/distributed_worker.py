"""The program that `test_processes.py` starts in two processes: `distributed_worker.py OUTPUT_DIRECTORY train ...`.

It saves a step, a validation and a push of each case. It then runs the command twice, and is killed the second time.
"""

import sys
from pathlib import Path

import psutil
import torch
from fastai.callback.core import Callback, CancelFitException
from training_helpers import create_cohort

from xprotonet_nb.cli import main
from xprotonet_nb.data.loaders import cxr_dataloaders
from xprotonet_nb.learner import xprotonet_learner
from xprotonet_nb.training.push import push_prototypes
from xprotonet_nb.utils import is_main_process, logger


class FirstStep(Callback):
    def after_backward(self):
        parameters = self.model.named_parameters()
        self.learn.results = {name: p.grad.clone() for name, p in parameters if p.grad is not None}
        self.results["loss"] = self.loss.detach()
        raise CancelFitException


CASES = {"finetune": {}, "paper": {"recipe": "paper", "prior": True}, "frozen": {"frozen": True}}


def run_case(recipe=None, prior=False, frozen=False):
    dls = cxr_dataloaders(create_cohort(), size=64, bs=8, device="cpu")
    assert len(dls.split_indices) % 2 or len(dls.valid_ds) % 2  # A last batch that two processes can't split evenly
    learn = xprotonet_learner(dls, "resnet18", recipe, prior=prior, frozen=frozen)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=FirstStep())
        learn.results["validation"] = torch.tensor(learn.validate())
        learn.results["scores"] = learn.get_preds()[0]
    sources, _, similarities = push_prototypes(learn.model, dls, prior)
    push_results = {
        "sources": sources,
        "similarities": similarities,
        "prototypes": learn.model.head.prototypes.detach(),
    }
    return learn.results | push_results | {"statistics": learn.model.backbone.model.layer3[0].bn1.running_var}


def kill_after_joint_epoch(record):
    if " joint " in record.getMessage() and is_main_process():
        psutil.Process().kill()
    return True


if __name__ == "__main__":
    output_directory, arguments = Path(sys.argv[1]), sys.argv[2:]
    results = {name: run_case(**options) for name, options in CASES.items()}
    if is_main_process():
        torch.save(results, output_directory / "cases.pt")
    assert main([*arguments, "--out", str(output_directory / "uninterrupted")]) == 0
    logger.addFilter(kill_after_joint_epoch)
    main([*arguments, "--out", str(output_directory / "killed")])
