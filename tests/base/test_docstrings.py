import inspect

from kerastorch._base.docstrings import SharedArgs

shared = SharedArgs("""
    axis: The axis
        to reduce.
    name: The key.
    **options: The rest.
""")


def test_shared_entries_join_those_of_a_class_in_the_order_of_its_signature():
    @shared
    @SharedArgs("scale: A factor.")
    class Total:
        """Add up.

        Args:
            name: Its own.

                A second paragraph: still its own.

        Attributes:
            axis: Not an argument's entry.
        """

        def __init__(self, axis, name, scale, **options):
            pass

    assert inspect.getdoc(Total).splitlines() == [
        "Add up.",
        "",
        "Args:",
        "    axis: The axis",
        "        to reduce.",
        "    name: Its own.",
        "",
        "        A second paragraph: still its own.",
        "    scale: A factor.",
        "    **options: The rest.",
        "",
        "Attributes:",
        "    axis: Not an argument's entry.",
    ]


def test_a_new_section_goes_before_the_others_and_has_only_what_the_function_takes():
    @shared
    def total(name):
        """Add up.

        Returns:
            The sum.
        """

    assert total.__doc__ == "Add up.\n\nArgs:\n    name: The key.\n\nReturns:\n    The sum."


def test_an_entry_for_an_argument_that_is_gone_is_not_hidden():
    @shared
    def total(name):
        """Add up.

        Args:
            gone: Stale.
        """

    assert total.__doc__.endswith("    name: The key.\n    gone: Stale.")
