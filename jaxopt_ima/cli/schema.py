"""`jaxopt-ima schema`."""


def command() -> None:
    """Print the JSON Schema of a system file, for editors."""
    from jaxopt_ima.formats.schema import json_schema
    from jaxsweep.files import to_json

    print(to_json(json_schema()))
