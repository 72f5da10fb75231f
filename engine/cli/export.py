from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.checkpoints import folders
from pretrain_engine.cli.options import Overwrite, require_one_process


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A save folder (its newest checkpoint) or an iter_* folder.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    overwrite: Overwrite = False,
    check: Annotated[bool, typer.Option(help="Compare its logits with the checkpoint's.")] = True,
    shard_gb: Annotated[float, typer.Option(min=0, help="The size of a file, and about the memory needed.")] = 5,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload it too. A new repository is private.")
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    require_one_process("export")
    folder = folders.require(checkpoint.expanduser())
    output = output.expanduser()

    from pretrain_engine.hf import export as exporting
    from pretrain_engine.hf.upload import upload
    from pretrain_engine.pretrain import load_providers
    from pretrain_engine.training.export_check import compare, require_memory

    files: list[str] = []

    def before_writing() -> None:
        if check:
            require_memory(folder)

    def inspect(staged: Path) -> None:
        files.extend(str(path.relative_to(staged)) for path in staged.rglob("*"))
        if check:
            print(compare(load_providers({}), folder, staged), flush=True)

    family = exporting.export(
        folder,
        output,
        overwrite=overwrite,
        shard_bytes=int(shard_gb * 1e9),
        before_writing=before_writing,
        check=inspect,
    )
    bare = " It has no tokenizer: the run's was not a Hugging Face one."
    if "tokenizer_config.json" in files:
        bare = ""
    print(f"Exported {folder} to {output}, as a {family.class_name}.{bare}", flush=True)
    if push_to_hub:
        print(f"Uploaded it to {upload(output, files, push_to_hub)}.")
