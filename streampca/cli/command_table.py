"""The arguments and help of each command, for the shell and for configs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    description: str
    examples: tuple[str, ...]
    """Shell arguments that follow the command's name."""
    takes_model: bool = False
    takes_input: bool = True
    output_help: str = ""
    """The help of `--out`, or an empty string if the command has no such flag."""
    writes_file: bool = False
    """Whether `out` is a required file, whose suffix selects the format."""

    @property
    def path_keys(self) -> tuple[str, ...]:
        """The keys of a config's job that name files."""
        usage = {"model": self.takes_model, "input": self.takes_input, "out": self.output_help}
        return tuple(key for key, is_used in usage.items() if is_used)


COMMANDS = {
    "inspect": CommandSpec(
        description="list the arrays in a file, and the command that would fit them",
        examples=("data.h5", "'sst_*.nc' -k 10 --memory 1GB"),
    ),
    "fit": CommandSpec(
        description="fit a PCA, then check it in a separate pass",
        examples=(
            "data.h5 -k 20 --out run --scores scores.parquet",
            "'sst_*.nc' --dataset sst --feature-multiplier sqrt-area -k 0.9 --out run",
            "cells.h5ad --normalize-total 1e4 --log1p --scale --clip 10 -k 50 --out run",
        ),
        output_help="the directory for model.zarr, summary.json and report.html",
    ),
    "evaluate": CommandSpec(
        description="measure how much of any data's variance a model explains",
        examples=("run held-out.h5", "run data.h5 -k 5 --json"),
        takes_model=True,
        output_help="a file for the summary, as JSON",
    ),
    "transform": CommandSpec(
        description="write each sample's scores",
        examples=(
            "run data.h5 --out scores.parquet",
            "run data.h5 -k 5 --diagnostics --out scores.h5",
        ),
        takes_model=True,
        output_help="a .parquet, .csv, .h5ad, .nc, .h5, .zarr or .npy path",
        writes_file=True,
    ),
    "reconstruct": CommandSpec(
        description="write the data as reconstructed from its scores",
        examples=("run data.h5 -k 5 --out denoised.zarr",),
        takes_model=True,
        output_help="a .zarr, .h5, .nc or .npy path",
        writes_file=True,
    ),
    "export": CommandSpec(
        description="write a model's components for other tools",
        examples=("run --out eofs.nc", "run -k 5 --out loadings.csv"),
        takes_model=True,
        takes_input=False,
        output_help="a .nc, .csv, .parquet, .h5 or .zarr path",
        writes_file=True,
    ),
    "update": CommandSpec(
        description="add new files to a run fitted with --updatable",
        examples=("run 'data_*.h5'",),
        takes_model=True,
    ),
    "run": CommandSpec(
        description="run the jobs in a YAML file",
        examples=("jobs.yaml", "jobs.yaml --job sst --dry-run"),
        takes_input=False,
    ),
}
