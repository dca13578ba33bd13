"""Adjusts what griffe reads from the source, before mkdocstrings builds api.md from the docstrings."""

import re

import griffe


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Fences doctests as code, since Markdown would read `>>>` as three nested quotations."""
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value
            )

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        """Shows the arguments of a class's `__new__` as those of the class."""
        if "__new__" in cls.members:
            cls.members["__init__"] = cls.members["__new__"]

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """Points each exported name at its function, and requires a docstring of it.

        griffe would take a function such as `adam` for the module of that name, and leave it out.
        """
        for name in map(str, pkg.exports or ()):
            if pkg[name].is_module:
                pkg.set_member(name, griffe.Alias(name, pkg[name].final_target[name]))
            if not pkg[name].has_docstring:
                raise ValueError(
                    f"{pkg.name}.{name} has no docstring, so the reference would lack it."
                )
