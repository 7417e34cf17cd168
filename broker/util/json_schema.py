"""Whether a value fits a JSON Schema.

Run as a program, it reads `[schema, value]`, or `[schema]` to have that looked over, and prints the fault.
"""

import json
import os
import sys
from typing import Any


def schema_fault(schema: Any) -> str | None:
    from jsonschema import Draft202012Validator, SchemaError, validators

    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except (SchemaError, RecursionError, TypeError, AttributeError) as error:
        return str(getattr(error, "message", error))[:300]
    return None


def misfit(schema: Any, value: Any) -> str:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # With an empty registry, a `$ref` is never fetched.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    fault = next(validator.iter_errors(value), None)
    return f"at {fault.json_path}: {fault.message[:500]}" if fault else ""


if __name__ == "__main__":
    os.nice(5)  # The broker comes first.
    job = json.load(sys.stdin)
    print((misfit(*job) if job[1:] else schema_fault(*job)) or "", end="")
