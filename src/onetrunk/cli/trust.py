"""`onetrunk trust`."""

from onetrunk.core.errors import UsageError


def trust(*runs: str) -> None:
    """Let the configs of runs from elsewhere run their code and contact their servers.

    Read each config and its code first. Runs that you train need no such step.

    Parameters
    ----------
    runs
        Run folders.
    """
    if not runs:
        raise UsageError("Name a run folder: onetrunk trust RUN...")
    from onetrunk.config.load import read_config_file
    from onetrunk.config.runs import run_folder_of
    from onetrunk.config.trust import describe_actions, grant_trust
    from onetrunk.core.files import CONFIG, writing

    for name in runs:
        if (run := run_folder_of(name)) is None:
            raise UsageError(f"{name} is not a run folder.")
        with writing(run):
            actions = grant_trust(run, read_config_file(run / CONFIG))
        print(f"Trusting {name}:{describe_actions(actions) or ' it runs and contacts nothing.'}")
