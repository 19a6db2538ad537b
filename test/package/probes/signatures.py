"""Prints the public names of the `regroup` in the given folder, with their members and parameters, one a line."""

import inspect
import sys

sys.path.insert(0, sys.argv[1])
import regroup  # noqa: E402


def describe(name, value):
    print(name)
    if inspect.isclass(value):
        for member in {*vars(value), *vars(value).get("__annotations__", ())}:
            if not member.startswith("_"):
                describe(f"{name}.{member}", getattr(value, member, None))
    elif callable(value):
        parameters = inspect.signature(value).parameters.values()
        # A new parameter without a default would break the old calls.
        print(f"{name} requires ({', '.join(each.name for each in parameters if each.default is each.empty)})")
        for position, each in enumerate(parameters):
            where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {position}, {each.kind.description}"
            print(f"{name}({each.replace(annotation=each.empty)}) {where}")


for public in regroup.__all__:
    describe(f"regroup.{public}", getattr(regroup, public))
