import pandas as pd

from xprotonet_nb.experiments import benchmark
from xprotonet_nb.experiments.runs import RunSettings


def test_every_job_is_timed_and_written_with_hardware(tmp_path, monkeypatch, capfd):
    create_jobs = benchmark._create_jobs

    def create_short_jobs(*arguments):
        """One round of each job, and one process for each kind of command."""
        for job, _, tasks in create_jobs(*arguments):
            yield job, 1, {name: task for name, task in tasks.items() if "shell" not in job or "same" not in name}

    monkeypatch.setattr(benchmark, "_create_jobs", create_short_jobs)
    tiny = RunSettings("test_resnet", 64, 8, max_epochs=1, pretrained=False)
    benchmark.run_benchmark(
        "resnet18", 64, 2, out=tmp_path / "bench.csv", file_count=20, default=tiny, patient_count=15
    )
    output = "".join(capfd.readouterr())
    assert "a training cycle" in output and "Don't rely" not in output and "\n[0, " not in output
    table = pd.read_csv(tmp_path / "bench.csv").set_index(["job", "contender"])
    assert len(table.groupby("job")) == 11 and (table.seconds > 0).all() and table.hardware.notna().all()
    assert table.images["many files to scores"].to_dict() == {
        "plain": 2,
        "same work": 2,
        "same backbone": 2,
        "default": 20,
    }
    assert (table.xs("plain", level="contender").speed_up == 1).all()
