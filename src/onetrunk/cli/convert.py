"""`onetrunk convert`."""


def convert(file: str, /) -> None:
    """Print an RL4LMs task file or a trlX config as an onetrunk config.

    Keys that are not carried over are listed on standard error, each with its reason.

    Parameters
    ----------
    file
        The YAML file to convert.
    """
    from onetrunk.config.importers.detect import convert_file

    print(convert_file(file), end="")
