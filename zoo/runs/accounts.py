"""Gives the account of any run from its folder alone, however and whenever it ended."""

from dataclasses import replace

from zoo.report.account import Account, read_note, sections_of_page
from zoo.report.curves import latest_scores
from zoo.runs.folder import RunFolder


def read_account(folder: RunFolder) -> Account:
    """It runs none of the user's code, and reads neither the data nor the weights."""
    settings, is_busy = folder.read_config().to_table(), folder.is_busy()
    note, records = read_note(folder.path), folder.read_history()
    account = Account(folder.path, settings, records, **note)
    if note and account.state != "running":
        return account
    # The metrics are written at once, and the note only now and then, or by no earlier release.
    step = int(records[-1]["step"]) if records else 0
    account = replace(
        account,
        step=max(step, account.step),
        updated=(folder.metrics if records else folder.config).stat().st_mtime,
        results={**account.results, **latest_scores(records), "steps": max(step, account.step)},
        sections=account.sections if note else sections_of_page(folder.path),
    )
    if is_busy:
        return replace(account, state="running")
    if not note and folder.is_finished():
        return replace(account, state="finished")
    saved = folder.list_checkpoints()
    start = f"step {int(saved[0].stem.removeprefix('step-')):,}" if saved else "the beginning"
    message = f"This run did not finish. Continue from {start}: {folder.resuming_command()}"
    return replace(account, state="killed" if note else "stopped", message=message)
