"""Keeps the weights of a checkpoint that the guard refuses, under a name that no trainer resumes from."""

import io
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import torch

from d2_ddp_guard.core import Finding, first_line, near, write_atomically
from d2_ddp_guard.distributed.job import Job


def refuse_save(job: Job, model: torch.nn.Module, errors: list[Finding]) -> None:
    """Writes the model's state dict aside, and stops the job. If it cannot be written, the save goes ahead."""
    name = f"refused-{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-rank{job.comm.rank}.pth"
    path = Path(job.reporter.output_dir or ".", "guard", name)
    try:
        torch.save(model.state_dict(), content := io.BytesIO())
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())
    except Exception as error:  # a full disk, or extra state that cannot be pickled
        told = f"the checkpoint is written all the same, since no copy could be kept: {first_line(error)}"
        job.reporter.report(replace(errors[0], severity="warning", evidence=[*errors[0].evidence, told]))
        return
    told = f"the model's state dict is kept in {near(path)}"
    message = f"{errors[0].message}, so no checkpoint was written"
    job.stop([replace(errors[0], message=message, evidence=[*errors[0].evidence, told]), *errors[1:]])
