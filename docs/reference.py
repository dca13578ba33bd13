"""What griffe needs to be told before mkdocstrings makes api.md of the docstrings."""

import re

import griffe


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Markdown would read a doctest as a quotation, three deep."""
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value
            )

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if "__new__" in cls.members:
            cls.members["__init__"] = cls.members["__new__"]

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """A function such as `adam` would be taken for the module of that name, and left out."""
        for name in map(str, pkg.exports or ()):
            if pkg[name].is_module:
                pkg.set_member(name, griffe.Alias(name, pkg[name].final_target[name]))
            if not pkg[name].has_docstring:
                raise ValueError(
                    f"{pkg.name}.{name} has no docstring, so the reference would lack it."
                )
